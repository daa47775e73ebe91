"""What is skipped, what is refused and what is served, among the schemas that real tools write."""

import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import AnyUrl, BaseModel, Field

from tests.stages.structured_output.test_lark_builder import INTEGER, STRING, SYNTAXES, Grammar, record
from tokenbus.stages.structured_output.json_schema import prepare, prepare_arguments
from tokenbus.stages.structured_output.schema import SchemaError

LOOK_AHEAD = r"^(?!\.)[a-z.]+@x$"
DRAFT_4 = "http://json-schema.org/draft-04/schema#"


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("pattern", STRING | {"pattern": LOOK_AHEAD, "maxLength": 3}, ".", "ab@x"),
        ("pattern", STRING | {"pattern": LOOK_AHEAD, "format": "email"}, "a@b.c", "a"),
        ("format", STRING | {"format": "path", "minLength": 1}, "/", ""),
        ("multipleOf", {"type": "number", "multipleOf": 1e-12, "minimum": 0}, 1, -1),
        ("uniqueItems", {"items": INTEGER, "uniqueItems": True}, [1, 1], [True]),
        ("contains", {"contains": STRING, "maxItems": 1}, [1], [1, 1]),
        ("not", INTEGER | {"not": {}}, 1, 1.5),
        ("if", INTEGER | {"if": {"const": 1}, "then": False}, 1, 1.5),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1, True),
        ("propertyNames", {"propertyNames": {"maxLength": 1}, "required": ["ab"]}, {"ab": 1}, {}),
        ("dependentRequired", record(a={}, b={}) | {"dependentRequired": {"a": ["b"]}}, {"a": 1}, {"c": 1}),
        ("patternProperties", record(a=INTEGER) | {"patternProperties": {"(?=b)": {}}}, {"b": 1}, {"a": []}),
        ("$ref", INTEGER | {"$ref": "#/$defs/missing"}, 1, 1.5),
        ("$ref", INTEGER | {"$ref": "other.json"}, 1, 1.5),
        ("$ref", INTEGER | {"$ref": "#/properties/v"}, 1, 1.5),
        ("required", record(a=INTEGER) | {"required": True}, {}, {"b": 1}),
        ("type", {"type": "int", "maximum": 1}, 1, 2),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_skipped_alone_or_refused_by_name(keyword, schema, good, bad):
    for build, write in SYNTAXES[:2]:
        grammar = Grammar(record(v=schema), build, strict=False)
        assert grammar.accepts(write({"v": good})) and not grammar.accepts(write({"v": bad}))
    with pytest.raises(SchemaError) as refusal:
        prepare(record(v=schema), strict=True)
    assert f"`{keyword}`" in str(refusal.value)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}, {"a": ""}),
        ({"items": INTEGER, "uniqueItems": False}, [1, 1], [""]),
        (INTEGER | {"uniqueItems": True, "format": "int32", "if": STRING}, 1, ""),
        (INTEGER | {"$schema": "mine", "$id": "a b", "x-guidance": 1, "examples": [{"not": 1}]}, 1, ""),
        (STRING | {"format": "starts_with", "pattern": "^a.*"}, "ab", "b"),
        ({"anyOf": [{"not": {}}, STRING]}, "", 1),
        ({"oneOf": [{"const": 1}, {"const": True}, STRING]}, True, 2),
        ({"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"items": [STRING], "additionalItems": False}, [""], ["", 1]),
        (record(**{"not": INTEGER, "$ref": STRING}), {"$ref": "", "not": 1}, {"not": ""}),
        ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": INTEGER}}, 1, ""),
        ({"$ref": "#a", "$defs": {"b": INTEGER | {"$anchor": "a"}}}, 1, ""),
        ({"$id": "https://a.test/b", "$ref": "c", "$defs": {"d": INTEGER | {"$id": "c"}}}, 1, ""),
        (INTEGER | {"$defs": {"unused": {"uniqueItems": True}}}, 1, ""),
    ],
)
def test_a_strict_schema_is_served_if_all_that_it_rules_out_can_be(schema, good, bad):
    assert Grammar(schema).matching([json.dumps(good), json.dumps(bad)]) == [json.dumps(good)]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (INTEGER | {"enum": ["1"]}, 1),
        (record(["a", "gone"], a=INTEGER), {"a": 1}),
        (STRING | {"minLength": 2, "maxLength": 1}, "ab"),
        ({"type": "array", "minItems": 2, "maxItems": 1}, [1, 2]),
    ],
)
def test_only_a_strict_schema_is_refused_for_contradicting_itself(schema, value):
    assert Grammar(schema, strict=False).accepts(json.dumps(value))
    assert not prepare(schema, strict=True).possible()


def test_a_function_is_strict_only_if_it_says_so():
    function = {"name": "f", "parameters": {"properties": {"to": STRING | {"pattern": LOOK_AHEAD}}}}
    assert [shape.keys for shape in prepare_arguments(function).shapes] == [["to"]]
    with pytest.raises(SchemaError, match="`pattern` at #/properties/to"):
        prepare_arguments(function | {"strict": True})


def test_a_long_tagged_union_is_known_not_to_overlap():
    schema = {"oneOf": [record(["kind"], kind={"const": index}) for index in range(400)]}
    assert Grammar(schema).matching(['{"kind": 399}', '{"kind": 400}']) == ['{"kind": 399}']


def test_unions_that_multiply_are_refused_before_they_take_long():
    schema = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}
    with pytest.raises(SchemaError, match="too complex"):
        Grammar(schema | {"type": "null", "enum": [1]})


class Leaf(BaseModel):
    size: Annotated[int, Field(gt=0)] | None = None
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    children: list[Annotated["Leaf | Branch", Field(discriminator="kind")]]


class Survey(BaseModel):
    tree: Branch
    by_name: dict[str, Leaf] = {}
    pair: tuple[int, str]
    code: Annotated[str, Field(pattern=r"^\w+$", max_length=4)]
    when: datetime
    id: UUID
    url: AnyUrl


class LooseSurvey(Survey):
    price: Decimal
    path: Path
    tags: set[int]


@pytest.mark.parametrize(("build", "write"), SYNTAXES)
@pytest.mark.parametrize(("model", "strict"), [(Survey, True), (LooseSurvey, False)])
def test_a_pydantic_model_takes_its_own_values_in_reverse(build, write, model, strict):
    value = model(
        tree=Branch(children=[Leaf(size=1), Branch(children=[Leaf()])]),
        by_name={"oak": Leaf()},
        pair=(1, "a"),
        code="ab",
        when="2024-01-02T03:04:05Z",
        id=UUID(int=1),
        url="https://a.test/b",
        price="1.50",
        path="/a",
        tags={1},
    ).model_dump_json()
    value = json.loads(value, object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    grammar = Grammar(model.model_json_schema(), build, strict)
    assert grammar.accepts(write(value))
    for wrong in ({"code": "a b"}, {"pair": [1]}, {"id": "1"}, {"tree": {"children": [{"size": 1}]}}):
        assert not grammar.accepts(write(value | wrong))
