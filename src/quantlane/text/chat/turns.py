"""Rewrites of a conversation's roles and their order, for templates that restrict them.

Each function takes template variables, which include `messages`, and returns new ones. It changes
only the messages that have the structure in question, so earlier turns stay in the prefix cache.
"""

from collections.abc import Callable
from itertools import groupby, takewhile

from quantlane.text.chat.messages import SYSTEM_ROLES, Json, join_paragraphs, serialize_value

_EMPTY_RESPONSE = "(no response)"
_DIALOGUE_ROLES = ("user", "assistant", "tool")


def group_results(variables: Json) -> Json:
    """Move tool results before any user or system messages that separate them from their calls."""
    groups: list[list[Json]] = [[]]
    for message in variables["messages"]:
        if message["role"] == "assistant":
            groups.append([])
        groups[-1].append(message)
    for group in groups:
        if group and "tool_calls" in group[0]:
            group[1:] = sorted(group[1:], key=lambda message: message["role"] != "tool")
    return variables | {"messages": [message for group in groups for message in group]}


def merge_system_prompt(variables: Json) -> Json:
    """Merge the leading system and developer messages into one."""
    messages = variables["messages"]
    if not (system_count := _count_leading_system_messages(messages)):
        return variables
    system_message = _merge_messages(messages[:system_count])
    return variables | {"messages": [system_message, *messages[system_count:]]}


def inline_system_prompt(variables: Json) -> Json:
    """Convert the leading system and developer messages to user text."""
    system_count = _count_leading_system_messages(variables["messages"])
    return _inline_roles(variables, lambda index, _: index < system_count)


def inline_later_roles(variables: Json, is_system: bool) -> Json:
    """Inline the system messages after the system prompt, or else the messages of unknown roles."""
    system_count = _count_leading_system_messages(variables["messages"])
    return _inline_roles(
        variables,
        lambda index, role: (
            index >= system_count
            and role not in _DIALOGUE_ROLES
            and (role in SYSTEM_ROLES) == is_system
        ),
    )


def merge_adjacent_messages(variables: Json, role: str) -> Json:
    messages: list[Json] = []
    for group_role, group in groupby(variables["messages"], lambda message: message["role"]):
        adjacent_messages = list(group)
        messages += (
            [_merge_messages(adjacent_messages)] if group_role == role else adjacent_messages
        )
    return variables | {"messages": messages}


def insert_first_user_message(variables: Json) -> Json:
    """Insert an empty user message after the system prompt, unless a user message follows it."""
    messages = list(variables["messages"])
    system_count = _count_leading_system_messages(messages)
    if system_count == len(messages) or messages[system_count]["role"] != "user":
        messages.insert(system_count, {"role": "user", "content": ""})
    return variables | {"messages": messages}


def close_tool_turns(variables: Json) -> Json:
    """Insert an assistant message between a tool call or result and a following user message."""
    messages = []
    is_in_tool_turn = False
    for message in variables["messages"]:
        if is_in_tool_turn and message["role"] == "user":
            messages.append({"role": "assistant", "content": _EMPTY_RESPONSE})
        messages.append(message)
        is_in_tool_turn = message["role"] == "tool" or "tool_calls" in message
    return variables | {"messages": messages}


def fill_empty_responses(variables: Json) -> Json:
    messages = [
        message | {"content": message["content"] or _EMPTY_RESPONSE}
        if message["role"] == "assistant" and "tool_calls" not in message
        else message
        for message in variables["messages"]
    ]
    return variables | {"messages": messages}


def replace_with_text(messages: list[Json], texts: dict[int, str]) -> list[Json]:
    """Replace the messages at the indices in `texts` with user text, merged with its neighbors.

    Text after a tool result is appended to that result. A user message there would start a new
    turn, and many templates would then omit the reasoning of the turn in progress.
    """
    groups: list[list[Json]] = []
    for index, message in enumerate(messages):
        previous_role = groups[-1][0]["role"] if groups else None
        if index in texts:
            message = {"role": "user", "content": texts[index]}
            should_merge = previous_role in ("user", "tool")
        else:
            should_merge = index - 1 in texts and previous_role == message["role"] == "user"
        if should_merge:
            groups[-1].append(message)
        else:
            groups.append([message])
    return list(map(_merge_messages, groups))


def _inline_roles(variables: Json, is_selected: Callable[[int, str], bool]) -> Json:
    texts = {
        index: f"{message['role']}: {serialize_value(message['content'])}"
        for index, message in enumerate(variables["messages"])
        if is_selected(index, message["role"])
    }
    return variables | {"messages": replace_with_text(variables["messages"], texts)}


def _count_leading_system_messages(messages: list[Json]) -> int:
    return len(list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages)))


def _merge_messages(messages: list[Json]) -> Json:
    if len(messages) == 1:
        return messages[0]
    merged_message = messages[0] | {"content": ""}
    for field in "content", "reasoning_content":
        if text := join_paragraphs(*(message.get(field) for message in messages)):
            merged_message[field] = text
    if tool_calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged_message["tool_calls"] = tool_calls
    return merged_message
