"""The tool types of the Responses API, each of which the model sees as a function."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from quantlane.server.errors import APIError
from quantlane.server.protocols.custom_tools import CustomTool
from quantlane.server.protocols.tools import (
    TOOL_SEARCH_NAME,
    ToolList,
    build_function_tool,
    qualify_tool_name,
)
from quantlane.server.validation import BaseSchema, FailFastList
from quantlane.text.chat.messages import Json

_MAX_NAMESPACE_LENGTH = 256  # each tool of a namespace repeats its name


class FunctionTool(BaseSchema):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def to_function(self) -> Json:
        return self.model_dump(exclude={"type"})


class SearchTool(BaseSchema):
    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None

    def to_function(self) -> Json:
        return {"name": TOOL_SEARCH_NAME} | self.model_dump(include={"description", "parameters"})


class NamespaceTool(BaseSchema):
    type: Literal["namespace"]
    name: str = Field(max_length=_MAX_NAMESPACE_LENGTH)
    description: str = ""
    tools: FailFastList[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


Tool = FunctionTool | CustomTool | SearchTool | NamespaceTool
Tools = ToolList[Annotated[Tool, Field(discriminator="type")]]


class DeclaredTool(NamedTuple):
    """A tool as the client identifies it, and its definition for `Model.chat`."""

    type: str
    name: str
    namespace: str | None = None
    definition: Json | None = None


def declare_tools(tools: Iterable[Tool]) -> dict[str, DeclaredTool]:
    """Return `tools` by the names that the model sees. A repeated tool replaces the earlier one."""
    declared_tools: dict[str, DeclaredTool] = {}
    for tool in tools:
        for declared_tool in _flatten_tool(tool):
            name = qualify_tool_name(declared_tool.namespace, declared_tool.name)
            earlier_tool = declared_tools.get(name, declared_tool)
            if (earlier_tool.type, earlier_tool.name) != (declared_tool.type, declared_tool.name):
                raise APIError(400, f"two different tools have the name {name[:100]!r}", "tools")
            declared_tools[name] = declared_tool
    return declared_tools


def _flatten_tool(tool: Tool) -> Iterator[DeclaredTool]:
    if not isinstance(tool, NamespaceTool):
        function = tool.to_function()
        yield DeclaredTool(tool.type, function["name"], None, build_function_tool(function))
        return
    for member_index, member in enumerate(tool.tools):
        function = member.to_function() | {"name": qualify_tool_name(tool.name, member.name)}
        if member_index == 0 and tool.description:
            function["description"] = f"{tool.description}\n\n{member.description or ''}".strip()
        yield DeclaredTool(member.type, member.name, tool.name, build_function_tool(function))
