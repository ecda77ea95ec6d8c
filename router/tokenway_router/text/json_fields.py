"""Reading the fields of a request that hold JSON text."""

from tokenway.errors import invalid
from tokenway_common.config.reading.strict_json import JsonError, parse_json
from tokenway_router.text.plan import JsonObject


def json_object(text: str, field: str) -> JsonObject:
    try:
        value = parse_json(text)
    except JsonError as error:
        raise invalid(f"{field}: {error}", field=field) from None
    if not isinstance(value, dict):
        raise invalid(f"{field} must be a JSON object", field=field)
    return value
