"""The real SDKs of the Responses and Messages APIs, checking each reply against their own types."""

import json

import anthropic
import openai
from transformers import AutoTokenizer

from tests.support.scripted import ScriptedServer
from tests.support.servers import MODEL_NAME, QUESTION

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's", "parameters": CITY}
THOUGHT = "<think>\nAsk a tool. 🦀\n</think>\n\n"
STRICT = {"max_retries": 0, "_strict_response_validation": True}


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


ASK_WEATHER = call_of("weather", city="Zürich 🦀")


class ApiServer(ScriptedServer):
    def __init__(self, folder):
        super().__init__(folder)
        options = {"api_key": "none", "http_client": self.http, **STRICT}
        self.responses = openai.OpenAI(base_url="http://testserver/v1", **options).responses
        self.messages = anthropic.Anthropic(base_url="http://testserver", **options).messages
        self._reference = AutoTokenizer.from_pretrained(folder)

    @property
    def last(self):
        return self.engine.requests[-1]

    @property
    def prompt_text(self):
        return self.tokenizer.decoder(None)(self.last.prompt)

    def says(self, text):
        self.engine.script = self.tokens(text)

    def respond(self, words, input=QUESTION, **fields):
        self.says(words)
        return self.responses.create(input=input, **{"model": MODEL_NAME} | fields)

    def message(self, text, messages=QUESTION, **fields):
        self.says(text)
        return self.messages.create(messages=messages, **{"model": MODEL_NAME, "max_tokens": 500} | fields)

    def by_transformers(self, messages, functions=(), **options):
        tools = [{"type": "function", "function": each} for each in functions] or None
        options = {"add_generation_prompt": True} | options
        return self._reference.apply_chat_template(messages, tools=tools, return_dict=False, **options)


def named_events(response):
    """Of a raw stream, each of whose events must be named by its type."""
    assert response.status_code == 200, response.text
    *blocks, rest = response.text.split("\n\n")
    events = [json.loads(block.partition("\ndata: ")[2]) for block in blocks]
    assert ([block.partition("\n")[0] for block in blocks], rest) == ([f"event: {each['type']}" for each in events], "")
    return events


def kept(request):
    """Each range of the request's retention, as its end and its time to live in seconds."""
    ranges = request.retention.token_range_retention_configs if request.retention else ()
    return [(each.token_end, each.duration_ms // 1000) for each in ranges]
