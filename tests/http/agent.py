"""An engine that calls tools by a script."""

import json

from omnistage_runtime import Chunk, Engine

PARAMS = {"model", "parallel_tool_calls", "response_format", "tool_choice", "tools"}


class Agent(Engine, params=PARAMS):
    """Asked to `call`, it calls every tool. Otherwise it shows what it was given."""

    async def generate(self, request, inputs):
        question = "".join([chunk.text async for chunk in inputs])
        if not question.startswith("call"):
            yield Chunk(text=json.dumps({"messages": request.messages, "params": request.params}))
            return
        yield Chunk(meta={"reasoning": "Tools "})
        yield Chunk(meta={"reasoning": "will know."})
        for index, tool in enumerate(request.params["tools"]):
            opening = {"id": f"call_{index}", "type": "function"}
            for piece in (
                opening | {"function": {"name": tool["function"]["name"]}},
                {"id": None, "function": {"name": None, "arguments": '{"city": '}},
                {"function": {"arguments": '"Zürich"}'}},
            ):
                yield Chunk(meta={"tool_calls": [{"index": index} | piece]})
        yield Chunk(meta={"finish_reason": "length" if question.endswith("cut") else "stop"})
