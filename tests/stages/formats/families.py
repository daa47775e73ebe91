"""Small templates of our own, one for each family, and models that have a template's tags as tokens."""

import re

from tests.stages.tokenizer.models import Served, write_model
from tokenbus.stages.formats import FORMATS, detect
from tokenbus.stages.formats.deepseek import CALL, CALL_END, CALLS, CALLS_END, SEP

TOOLS = "{% if tools %}<s>tools:{{ tools | tojson }}</s>{% endif %}"
THINK = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
PAIRS = "{% for k, v in c.function.arguments.items() %}"
RAW = "{{ v if v is string else v | tojson }}"


def template(call, thinking=THINK, begin="", between="", end=""):
    """Line breaks are written as expressions, since transformers drops those that follow a Jinja block."""
    text = (
        TOOLS
        + ("{% for m in messages %}<s>{{ m.role }}:" + thinking + "{{ m.content }}")
        + ("{% if m.tool_calls %}" + begin)
        + ("{% for c in m.tool_calls %}{% if not loop.first %}" + between + "{% endif %}" + call)
        + ("{% endfor %}" + end + "{% endif %}</s>{% endfor %}")
        + "{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )
    return text.replace("%}\n", "%}{{ '\\n' }}")


GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, each in v.items() %}{{ k }}:{{ show(each) }}"
    '{{ "" if loop.last else "," }}{% endfor %}{{ "}" }}'
    '{% elif v is sequence %}[{% for each in v %}{{ show(each) }}{{ "" if loop.last else "," }}{% endfor %}]'
    "{% else %}{{ v }}{% endif %}{% endmacro %}"
)
HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.role != 'assistant' %}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.reasoning_content %}"
    "<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant{% endif %}"
    "{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}<|return|>{% else %}"
    "{% if m.content %}<|channel|>commentary<|message|>{{ m.content }}<|end|><|start|>assistant{% endif %}"
    "{% for c in m.tool_calls %}"
    f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{JSON}"
    "{{ '<|call|>' if loop.last else '<|end|><|start|>assistant' }}"
    "{% endfor %}{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
MISTRAL_THINK = THINK.replace("<think>", "[THINK]").replace("</think>", "[/THINK]")
TEMPLATES = {
    "hermes": template(f'<tool_call>\n{{"name": "{NAME}", "arguments": {JSON}}}\n</tool_call>', between="\n"),
    "llama3_json": "{# <|start_header_id|> #}"
    + template(f'{{"name": "{NAME}", "parameters": {JSON}}}', "", "<|python_tag|>", "; "),
    "qwen3_coder": template(
        f"<tool_call>\n<function={NAME}>\n{PAIRS}<parameter={{{{ k }}}}>\n"
        "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>"
    ),
    "glm45": template(
        f"\n<tool_call>{NAME}\n{PAIRS}"
        f"<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{RAW}</arg_value>\n{{% endfor %}}</tool_call>"
    ),
    "glm47": template(
        f"<tool_call>{NAME}{PAIRS}"
        f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{RAW}</arg_value>{{% endfor %}}</tool_call>"
    ),
    "deepseek_v3": template(
        f"{CALL}function{SEP}{NAME}\n```json\n{JSON}\n```{CALL_END}", THINK, CALLS, "\n", CALLS_END
    ),
    "deepseek_v31": template(f"{CALL}{NAME}{SEP}{JSON}{CALL_END}", THINK, CALLS, "", CALLS_END),
    "mistral": template(f"[TOOL_CALLS]{NAME}[ARGS]{JSON}", MISTRAL_THINK),
    "mistral_list": template(
        f'{{"name": "{NAME}", "arguments": {JSON}, "id": "{{{{ c.id }}}}"}}', "", "[TOOL_CALLS] [", ", ", "]"
    ),
    "gemma4": GEMMA_VALUE
    + template(
        f"<|tool_call>call:{NAME}{{{{ show(c.function.arguments) }}}}<tool_call|>",
        THINK.replace("<think>", "<|channel>thought\n").replace("</think>", "\n<channel|>"),
    ),
    "harmony": HARMONY,
}
TAG = re.compile(
    r"<[|\uff5c][^\s<>]+>|<\w+(?:\||_of_turn)>|</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]"
)


def serve(folder, chat_template, special=True, end_of_turn=None):
    """With `special`, every tag is a special token. Otherwise only those of turns and channels are."""
    form = FORMATS[detect(chat_template) or "hermes"]
    tags = sorted({*TAG.findall(chat_template), *form.tags})
    added = [] if special or form.thinking.channels else [*form.tags, "<think>", "</think>"]
    special_tags = [tag for tag in tags if tag not in added]
    # `write_model` numbers its special tokens from 258.
    generation = (
        {"eos_token_id": 258 + special_tags.index(end_of_turn)} if end_of_turn in special_tags else {}
    )
    added, config = [tag for tag in tags if tag in added], {"max_position_embeddings": 1 << 16}
    return Served(write_model(folder, chat_template, added, special_tags, config, generation))
