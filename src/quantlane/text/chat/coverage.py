"""Selection of the rewrites that make a template render every message, tool call and tool.

Whether a template drops a message depends on its role and position. So a probe conversation with
the same structure is rendered, in which each text is a numbered marker.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, pairwise

from quantlane.errors import MessageError
from quantlane.text.chat import generic_forms, turns
from quantlane.text.chat.capabilities import PROBE_SCHEMA, RenderFunction
from quantlane.text.chat.messages import SYSTEM_ROLES, Json, unwrap_function
from quantlane.text.parsing.delimiters import ToolCallFormat

Rewrite = Callable[[Json], Json]

MARKER_PATTERN = re.compile(r"987\d{7}")  # Jinja filters leave digits unchanged


def select_rewrites(
    variables: Json, render: RenderFunction, call_format: ToolCallFormat
) -> list[Rewrite]:
    """Return the fewest rewrites that are needed, or raise if the template still drops data."""
    probe_variables, labels_by_marker = _build_probe(variables)
    probes = [probe_variables]
    if _may_constrain_next_turn(variables["messages"]):
        next_message = {"role": "assistant", "content": "probe_response"}
        probes.append(probe_variables | {"messages": [*probe_variables["messages"], next_message]})
    markers_by_input: dict[str, set[str]] = {}  # most rewrites do not change a given conversation

    def render_markers(rewritten_probe: Json) -> set[str]:
        input_json = json.dumps(rewritten_probe)
        if input_json not in markers_by_input:
            text = render(rewritten_probe) or ""
            markers_by_input[input_json] = _find_rendered_markers(rewritten_probe["messages"], text)
        return markers_by_input[input_json]

    def find_dropped_labels(rewrites: Iterable[Rewrite]) -> list[str]:
        rewrites = list(rewrites)
        for probe in probes:
            markers = render_markers(apply_rewrites(probe, rewrites))
            if dropped_markers := labels_by_marker.keys() - markers:
                return [labels_by_marker[marker] for marker in sorted(dropped_markers)]
        return []

    if not find_dropped_labels([]):
        return []
    stages = _build_stages(call_format)
    selection = {name: alternatives[-1] for name, alternatives in stages.items()}
    if dropped_labels := find_dropped_labels(chain(*selection.values())):
        if render(probe_variables) is None or not MARKER_PATTERN.search(
            render({"messages": [{"role": "user", "content": format_marker(0)}]}) or ""
        ):
            return []  # the template rejects the conversation, or does not take text messages
        raise MessageError(
            f"the chat template drops {dropped_labels[0]}: remove it, or supply another template"
        )
    # The stages that depart furthest from the model's training format are minimized first.
    for name in dict.fromkeys(["tools", "calls", "system_prompt", *stages]):
        for alternative in stages[name]:
            selection[name] = alternative
            if not find_dropped_labels(chain(*selection.values())):
                break
    return list(chain(*selection.values()))


def _may_constrain_next_turn(messages: list[Json]) -> bool:
    """Return whether a template that accepts `messages` might reject the response that follows.

    A check for alternating roles can mistake a system message, or content that is split from its
    calls, for that response. Rewriting them only in the next request would change the prefix.
    """
    last_role = messages[-1]["role"]
    has_content_with_calls = any("tool_calls" in item and item["content"] for item in messages)
    return last_role in SYSTEM_ROLES or (last_role == "tool" and has_content_with_calls)


def _build_stages(call_format: ToolCallFormat) -> dict[str, list[list[Rewrite]]]:
    """Return the stages in order of application, with alternatives from native to most generic."""
    inline_calls = partial(generic_forms.inline_calls, call_format=call_format)
    inline_results = generic_forms.inline_results
    split_calls = generic_forms.split_calls
    split_closed_content = partial(generic_forms.split_content, include_open_turn=False)
    split_content = partial(generic_forms.split_content, include_open_turn=True)
    return {
        "tools": [[], [partial(generic_forms.inline_tools, call_format=call_format)]],
        "arguments": [[], [generic_forms.wrap_arguments]],
        "adjacent_responses": [[], [partial(turns.merge_adjacent_messages, role="assistant")]],
        "result_order": [[], [turns.group_results]],
        "orphan_results": [[], [partial(inline_results, only_orphans=True)]],
        "calls": [
            [],
            [split_calls],
            [split_closed_content],
            [split_closed_content, split_calls],
            [split_content],
            [split_content, split_calls],
            [generic_forms.move_content_to_results],
            [inline_calls],
            [inline_results],
            [inline_calls, inline_results],
        ],
        "later_system": [[], [partial(turns.inline_later_roles, is_system=True)]],
        "unknown_roles": [[], [partial(turns.inline_later_roles, is_system=False)]],
        "system_prompt": [[], [turns.merge_system_prompt], [turns.inline_system_prompt]],
        "adjacent_queries": [[], [partial(turns.merge_adjacent_messages, role="user")]],
        "first_query": [[], [turns.insert_first_user_message]],
        "interruptions": [[], [turns.close_tool_turns]],
        "empty_responses": [[], [turns.fill_empty_responses]],
    }


def _find_rendered_markers(messages: list[Json], text: str) -> set[str]:
    """Return the markers in `text`, except those of misplaced messages.

    A message is misplaced if it is joined to the previous one with no separator, or if it is a
    system message that the template moves to the start, which would invalidate the prefix cache.
    """
    offsets = {match[0]: match.start() for match in MARKER_PATTERN.finditer(text)}
    rendered_markers = set(offsets)
    marked_messages = [
        (message["role"], markers)
        for message in messages
        if (markers := MARKER_PATTERN.findall(str(message["content"])))
        and rendered_markers.issuperset(markers)
    ]
    for (previous_role, previous_markers), (role, markers) in pairwise(marked_messages):
        distance = offsets[markers[0]] - offsets[previous_markers[-1]]
        is_joined = role == previous_role != "tool" and distance == len(markers[0])
        if is_joined or (role in SYSTEM_ROLES and distance < 0):
            rendered_markers.discard(markers[0])
    return rendered_markers


def apply_rewrites(variables: Json, rewrites: Iterable[Rewrite]) -> Json:
    for rewrite in rewrites:
        variables = rewrite(variables)
    return variables


def _build_probe(variables: Json) -> tuple[Json, dict[str, str]]:
    """Return the probe's variables, and a description of what each marker replaces."""
    labels_by_marker: dict[str, str] = {}

    def create_marker(label: str) -> str:
        marker = format_marker(len(labels_by_marker))
        labels_by_marker[marker] = label
        return marker

    messages = [dict(message) for message in variables["messages"]]
    for message_index, message in enumerate(messages):
        label = f"message {message_index}"
        # Other content consists of template-specific parts, which `find_unrendered_message` checks.
        if message["content"] and (
            isinstance(message["content"], str) or message["role"] == "tool"
        ):
            message["content"] = create_marker(label)
        if message.get("reasoning_content"):
            message["reasoning_content"] = "probe_reasoning"
        if "tool_calls" in message:
            message["tool_calls"] = [
                _build_probe_call(tool_call, create_marker(f"a tool call of {label}"))
                for tool_call in message["tool_calls"]
            ]
    probe_variables = variables | {"messages": messages}
    if variables.get("tools"):
        probe_variables["tools"] = [{"name": create_marker("tools"), "parameters": PROBE_SCHEMA}]
    return probe_variables, labels_by_marker


def _build_probe_call(tool_call: Json, marker: str) -> Json:
    function = unwrap_function(tool_call)
    arguments = {"probe_key": marker} if isinstance(function["arguments"], dict) else marker
    return {
        "id": tool_call.get("id"),
        "function": {"name": function["name"], "arguments": arguments},
    }


def format_marker(marker_index: int) -> str:
    return f"987{marker_index:07}"
