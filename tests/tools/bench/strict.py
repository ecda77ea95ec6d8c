"""Reading JSON as the strictest reader would."""

import json


def strictly(text):
    def refuse(literal):
        raise AssertionError(literal)

    def unique(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    value = json.loads(text, parse_constant=refuse, object_pairs_hook=unique)
    json.dumps(value, ensure_ascii=False).encode()  # Fails on a lone surrogate.
    return value
