"""A web server on loopback with a picture, and with each way in which a download goes wrong."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.images import file_of, picture

PICTURE = picture(7)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.seen.append(self.path)
        targets = {
            "/moved": "/picture",
            "/away": f"http://localhost:{site.server_port}/picture",
            "/circle": "/circle",
        }
        with suppress(ConnectionError):
            self.send_response(302 if self.path in targets else 404 if self.path == "/nothing" else 200)
            if self.path in targets:
                self.send_header("location", targets[self.path])
            self.end_headers()
            if self.path == "/slow":
                site.go_on.wait(60)
            self.wfile.write(bytes(33 * 2**20) if self.path == "/huge" else file_of(PICTURE))

    def log_message(self, *_):
        pass


@contextmanager
def serving_site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.url, site.seen, site.go_on = f"http://127.0.0.1:{site.server_port}", [], threading.Event()
        threading.Thread(target=site.serve_forever, args=(0.02,)).start()
        try:
            yield site
        finally:
            site.go_on.set()
            site.shutdown()
