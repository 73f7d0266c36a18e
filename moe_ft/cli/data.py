"""moe-ft data"""

import json

from moe_ft.cli.parsing import SWITCH, Parser, build, require
from moe_ft.settings import DataSettings, SourceSettings, StudySettings, require_not_negative


def main(argv: list[str]) -> None:
    parser = Parser("data", SourceSettings, DataSettings, StudySettings)
    parser.add_argument("--model", help="Hub id or folder of a model, or a run. No weights are read.")
    parser.add_argument("--revision", help="Hub branch, tag or commit of the model.")
    parser.add_argument("--trust_remote_code", default=False, **SWITCH)
    parser.add_argument("--eval_data", help="Test data, to count its rows that are also trained on.")
    parser.add_argument("--show", type=int, default=5, help="Examples to show. Default: 5.")
    parser.add_argument("--json", default=False, help="Print one JSON object.", **SWITCH)
    parsed = parser.parse_args(argv)
    require(parsed, "model", "data")
    require_not_negative(parsed, "show")

    from moe_ft.settings import RunSettings
    from moe_ft.workflows.data import Preview

    names = ("model", "revision", "trust_remote_code", "eval_data")
    settings = RunSettings(**vars(build(SourceSettings, parsed)), **{name: getattr(parsed, name) for name in names})
    preview = Preview(settings, build(DataSettings, parsed), build(StudySettings, parsed))
    if parsed.json:
        print(json.dumps(preview.to_dict(parsed.show)))
    else:
        preview.print(parsed.show)
