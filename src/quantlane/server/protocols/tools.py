"""Conversion of tools, tool calls and `tool_choice` between the protocols and `Model.chat`."""

from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from quantlane.api.outputs import Completion, Delta
from quantlane.server.errors import APIError
from quantlane.server.validation import FailFastList
from quantlane.text.chat.messages import Json, ToolCall, serialize_value, unwrap_function

TOOL_SEARCH_NAME = "tool_search"
_DEFAULT_NAMESPACE = "functions"
# Tools that run on the provider's servers. A version suffix may follow each type.
_HOSTED_TYPE_PREFIXES = (
    "advisor",
    "clock",
    "code_execution",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "tool_search",
    "video_read",
    "web_fetch",
    "web_search",
)


class CallFragment(NamedTuple):
    """The part of a tool call that one output adds."""

    id: str
    name: str
    arguments: str  # the next fragment of JSON text
    tool_call: ToolCall | None  # set in the fragment that completes the call


def get_call_fragments(output: Delta | Completion) -> list[CallFragment]:
    """Return one fragment for each call that `output` starts, extends or completes, in order."""
    if isinstance(output, Completion):
        return [
            CallFragment(call.id, call.name, serialize_value(call.arguments), call)
            for call in output.tool_calls
        ]
    completed_calls = {call.id: call for call in output.tool_calls}
    fragments = [
        CallFragment(delta.id, delta.name, delta.arguments, completed_calls.pop(delta.id, None))
        for delta in output.tool_call_deltas
    ]
    # An earlier delta had the last arguments of the remaining calls.
    closing_fragments = [
        CallFragment(call.id, call.name, "", call) for call in completed_calls.values()
    ]
    return closing_fragments + fragments


def _remove_hosted_tools(tools: Any) -> Any:
    def is_hosted(tool: Any) -> bool:
        match tool:
            case {"type": "tool_search", "execution": "client"}:
                return False
            case {"type": str(tool_type)}:
                return tool_type.startswith(_HOSTED_TYPE_PREFIXES)
        return False

    return [tool for tool in tools if not is_hosted(tool)] if isinstance(tools, list) else tools


type ToolList[Tool] = Annotated[FailFastList[Tool], BeforeValidator(_remove_hosted_tools)]


def qualify_tool_name(namespace: str | None, name: str) -> str:
    """Return the name that the model sees. Some call formats do not allow a dot in it."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def build_function_tool(function: Json) -> Json:
    non_null_fields = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": non_null_fields}


def build_function_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def build_tool_options(
    tools: list[Json], tool_choice: str | Json, parallel_tool_calls: bool
) -> dict[str, Any]:
    match _flatten_tool_choice(tool_choice):
        case "auto" | "none" | "required":
            pass
        case {"type": "allowed_tools", "mode": mode, "tools": [*allowed_entries]} if all(
            isinstance(entry, dict) for entry in allowed_entries
        ):
            allowed_names = set(map(_get_chosen_name, allowed_entries))
            allowed_tools = [
                tool for tool in tools if unwrap_function(tool)["name"] in allowed_names
            ]
            return build_tool_options(allowed_tools, mode, parallel_tool_calls)
        case dict(entry) if name := _get_chosen_name(entry):
            tool_choice = name
        case _:
            raise APIError(
                400,
                f"must be auto, none, required or a function, got {tool_choice!r:.80}",
                "tool_choice",
            )
    if not tools and tool_choice not in ("auto", "none"):
        raise APIError(
            400, f"must be auto or none when tools is empty, got {tool_choice!r:.80}", "tool_choice"
        )
    if not tools:
        return {}
    return {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": parallel_tool_calls}


def _get_chosen_name(entry: Json) -> str | None:
    """Return the name of the tool that a `tool_choice` or an `allowed_tools` entry refers to."""
    match _flatten_tool_choice({"type": "function"} | entry):
        case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
            return qualify_tool_name(namespace, name)
        case {"type": "function" | "custom", "name": str(name)}:
            return name
        case {"type": "tool_search"}:
            return TOOL_SEARCH_NAME
    return None


def _flatten_tool_choice(tool_choice: str | Json) -> str | Json:
    """Convert a nested Chat Completions `tool_choice` to the flat form of the Responses API."""
    if isinstance(tool_choice, str) or not isinstance(choice_type := tool_choice.get("type"), str):
        return tool_choice
    nested_fields = tool_choice.get(choice_type)
    if not isinstance(nested_fields, dict):
        return tool_choice
    return tool_choice | nested_fields | {"type": choice_type}
