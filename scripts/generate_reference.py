"""Writes the sidecar's JSON Schema and the tables in the docs. --check only compares them."""

import json
import re
import sys
from pathlib import Path

from tokenway_common.config.engine.options import EngineOptions
from tokenway_tools.cli.engine_flags import option_schemas
from tokenway_worker.native.models.registry import FAMILIES

ROOT = Path(__file__).parent.parent
SCHEMA = ROOT / "deploy/engine-args.schema.json"
PAGE = ROOT / "docs/configuration.md"
MODELS_PAGE = ROOT / "docs/models.md"


def schema() -> str:
    whole = EngineOptions.model_json_schema()
    whole["properties"]["$schema"] = {"type": "string"}
    return json.dumps(whole, indent=2) + "\n"


def page() -> str:
    rows = ["| Option | Values | Meaning |", "|---|---|---|"]
    for name, option in option_schemas().items():
        values = ", ".join(map(str, option.get("enum", []))) or option.get("type", "object")
        default = option.get("default")
        if isinstance(default, str):
            values += f" (default: {default})"
        elif isinstance(default, int | float):
            values += f" (default: {json.dumps(default)})"
        rows.append(f"| `{name}` | {values} | {option['description']} |")
    return with_table(PAGE, "options", rows)


def models_page() -> str:
    rows = ["| Family | `model_type` | Checked with trained weights |", "|---|---|---|"]
    for family in FAMILIES:
        checked = f"`{family.checked_with}`" if family.checked_with else "No"
        rows.append(f"| {family.title} | `{family.model_type}` | {checked} |")
    return with_table(MODELS_PAGE, "families", rows)


def with_table(path: Path, marker: str, rows: list[str]) -> str:
    table = "\n".join([f"<!-- {marker} -->", *rows, "<!-- end -->"])
    return re.sub(f"(?s)<!-- {marker} -->.*<!-- end -->", lambda _: table, path.read_text())


if __name__ == "__main__":
    for path, text in ((SCHEMA, schema()), (PAGE, page()), (MODELS_PAGE, models_page())):
        if "--check" not in sys.argv:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is stale; run `make generate`")
