"""Tools and calls as each vendor writes them."""

from collections.abc import Iterator, Mapping

from moe_ft.data.conversation import Call, Json
from moe_ft.data.layouts.fields import Fields, decoded, listed, without_nulls
from moe_ft.errors import UserError


def read_call(value: Json, padded: bool) -> Call:
    outer = Fields(decoded(value, "a tool call"), "a tool call")
    function = Fields(outer.take_json("function"), "a call's `function`") if outer.peek("function") else outer
    name = function.take("name")
    arguments = function.take("arguments", "args", "input", "parameters")
    if padded:
        arguments = without_nulls(arguments)
    arguments = decoded(arguments, "a tool call's `arguments`") or {}
    if not (isinstance(name, str) and name and isinstance(arguments, Mapping)):
        raise UserError("a tool call must have a name, and an object of arguments.")
    return Call(name, arguments, outer.take_text("id", "call_id", "tool_use_id") or None)


def read_tools(row: Fields) -> tuple[Mapping[str, Json], ...]:
    entries = listed(row.take_json("tools", "functions"))
    if not entries and "tools" in (row.peek("tool_config") or ()):  # Bedrock
        entries = listed(Fields(row.take_json("tool_config"), "`toolConfig`").take("tools"))
    nulls_that_count = () if row.padded else ("default",)
    tools = (without_nulls(decoded(entry, "a tool"), nulls_that_count) for entry in entries)
    return tuple(read for tool in tools for read in _in_openai_form(tool))


def _in_openai_form(tool: Json) -> Iterator[Mapping[str, Json]]:
    fields = Fields(tool, "a tool")
    if isinstance(fields.peek("function"), Mapping):
        yield tool if "type" in tool else {"type": "function", **tool}
    elif "function_declarations" in fields:  # Gemini
        for declaration in listed(fields.take("function_declarations")):
            yield from _in_openai_form(declaration)
    elif "tool_spec" in fields:  # Bedrock
        yield from _in_openai_form(fields.take("tool_spec"))
    elif "name" in fields:
        function = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
        if schema := fields.find("input_schema", "parameters_json_schema"):  # Anthropic, Bedrock; Gemini
            parameters = decoded(function.pop(fields.spellings[schema]), "a tool's schema") or {}
            function["parameters"] = parameters.get("json", parameters)
        yield {"type": "function", "function": function}
    else:
        raise UserError("a tool must be a function with a name.")
