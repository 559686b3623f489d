"""Random JSON schemas. Every string, number and array is bounded, so that a reply can always end."""

import random

LEAVES = [
    {"type": "boolean"},
    {"type": ["integer", "null"], "minimum": -40, "maximum": 2500},
    {"type": "integer", "minimum": 0, "maximum": 999, "multipleOf": 7},
    {"type": "number", "minimum": 0, "maximum": 5, "multipleOf": 0.25},
    {"type": "string", "minLength": 1, "maxLength": 8},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"enum": ["red", "green", 'naïve "blue"', 3, None]},
    {"const": "fixed"},
    {"$ref": "#/$defs/point"},
]
POINT = {"type": "array", "prefixItems": [{"enum": [0, 1]}, {"type": "boolean"}], "items": False, "minItems": 2}
NAMES = ["name", "age", "tags", "is valid", "größe", "when"]


def varied_schema(seed):
    chooser = random.Random(seed)

    def make(depth, kind):
        if depth == 0 or kind == "leaf":
            return chooser.choice(LEAVES)
        children = [make(depth - 1, chooser.choice(["leaf", "leaf", "object", "array", "anyOf"])) for _ in range(3)]
        if kind == "array":
            return {"type": "array", "items": children[0], "minItems": chooser.randint(0, 2), "maxItems": 3}
        if kind == "anyOf":
            return {"anyOf": children[:2]}
        names = chooser.sample(NAMES, 3)
        properties = dict(zip(names, children, strict=True))
        return {"type": "object", "properties": properties, "required": names[1:], "additionalProperties": False}

    return {**make(2, chooser.choice(["object", "object", "array"])), "$defs": {"point": POINT}}
