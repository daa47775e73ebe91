import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from tokenbus.gateway.http.app import ApiRoute, Dialect, build_app
from tokenbus.gateway.http.auth import Keys


async def fine(request):
    return PlainTextResponse("fine")


def route(path, methods="GET", handler=fine, key="api"):
    return ApiRoute(methods, path, handler, "A route", key=key)


def dialect(name, *routes):
    return Dialect(lambda failure: PlainTextResponse(name, failure.status), routes)


def client(api_key=None, admin_key=None):
    first = dialect("first", route("/health", key="none"), route("/open"))
    second = dialect("second", route("/admin/{name}", key="admin"))
    return TestClient(build_app([first, second], Keys({api_key: "name"} if api_key else {}, admin_key)))


@pytest.mark.parametrize(
    ("keys", "statuses"),
    [
        ((None, None), {None: (200, 200), "user": (200, 200)}),
        (("user", None), {None: (401, 403), "user": (200, 403), "": (401, 403)}),
        ((None, "root"), {None: (200, 401), "user": (200, 401), "root": (200, 200)}),
        (("user", "root"), {None: (401, 401), "user": (200, 401), "root": (200, 200), "x": (401, 401)}),
    ],
)
@pytest.mark.parametrize("header", [("authorization", "Bearer {}"), ("x-api-key", "{}")])
def test_each_key_opens_its_own_routes(keys, statuses, header):
    http = client(*keys)
    for key, expected in statuses.items():
        headers = {} if key is None else {header[0]: header[1].format(key)}
        assert (
            tuple(http.get(path, headers=headers).status_code for path in ("/open", "/admin/x")) == expected
        )
    assert http.get("/health").status_code == 200


def test_a_browsers_password_opens_admin_routes_alone():
    http = client("user", "root")
    assert http.get("/admin/x", auth=("anyone", "root")).status_code == 200
    assert http.get("/admin/x", auth=("root", "user")).status_code == 401
    assert http.get("/admin/x", headers={"authorization": "Basic a"}).status_code == 401
    assert http.get("/open", auth=("anyone", "root")).status_code == 401


def test_an_error_takes_the_form_of_its_routes_dialect():
    assert client("user", "root").get("/admin/x").text == "second"
    wrong_method, unknown = client().post("/admin/x"), client().get("/elsewhere")
    assert (wrong_method.status_code, wrong_method.text) == (405, "second")
    assert (unknown.status_code, unknown.text) == (404, "first")
