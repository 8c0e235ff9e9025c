"""The files that go with an export's weights: the tokenizer, its chat template, the stop tokens and the base's code.

The chat template is extended to do by itself what anytune does around it, so that other programs prompt the model as
training did.
"""

import copy
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from anytune.data.chat.named import DEFAULT_SYSTEM, as_chat_template, by_name
from anytune.data.chat.template import Template
from anytune.data.conversations import Conversation, RowError
from anytune.data.encoder import Encoder
from anytune.errors import InputError, first_line
from anytune.exports.processor import save_args
from anytune.exports.reference import PROBE_TURNS
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import verification_error
from anytune.model_types import Tokenizer
from anytune.models.loading.companion_files import as_ids, code_and_processors, generation_values
from anytune.models.loading.source import PROCESSOR_TEMPLATE_FILE
from anytune.runs import atomic
from anytune.runs.record import GENERATION_FILE
from anytune.runs.trained_recipe import class_files, prompt_files

# Text on which tokenizers with the same vocabulary can still differ.
_AWKWARD_TEXT = "  Two  spaces,\ta tab\n\nand 12345 naïve 東京 🙂 don't."

# The named templates that training renders with.
_TRAINED_TEMPLATES = ("default", "tool_use")
# For a template with no system role: puts the system prompt before the first question. It is one line, since Jinja
# drops the line break after a block and the template then starts a line as before.
_FOLD_SYSTEM = (
    "{% if messages | length > 1 and messages[0].role == 'system' and messages[1].role == 'user' %}"
    "{% set opening_text = messages[0].content %}{% set first_question = messages[1].content %}"
    "{% if opening_text is not string %}{% set opening_text = opening_text | map(attribute='text') | join %}{% endif %}"
    "{% set opening_text = opening_text ~ ('\\n\\n' if opening_text else '') %}"
    "{% if first_question is string %}{% set first_question = opening_text ~ first_question %}"
    "{% elif first_question and first_question[0].type == 'text' %}"
    "{% set first_question = [{'type': 'text', 'text': opening_text ~ first_question[0].text}] + first_question[1:] %}"
    "{% else %}{% set first_question = [{'type': 'text', 'text': opening_text}] + first_question %}{% endif %}"
    "{% set messages = [{'role': 'user', 'content': first_question}] + messages[2:] %}{% endif %}\n"
)
# llama.cpp knows no numeric escapes, so every other character stands as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    for name, file in files.items():
        shutil.copyfile(file, folder / name)


def write_system_and_classes(subject: ExportSubject, folder: Path) -> None:
    for name, content in (prompt_files(subject.recipe.system, {}) | class_files(subject.trained.classes)).items():
        (folder / name).write_bytes(content)


def trained_stop_ids(subject: ExportSubject) -> list[int]:
    encoder = subject.encoder
    ids = encoder.stop_ids() if encoder.has_own_template else as_ids(encoder.tokenizer.eos_token_id)
    return [token for token in ids if token < subject.vocab_size]


def write_generation_config(subject: ExportSubject, folder: Path) -> None:
    atomic.write_json(folder / GENERATION_FILE, generation_values(subject.companions, trained_stop_ids(subject)))


def processor_files(subject: ExportSubject) -> dict[str, Path]:
    source, template = subject.companions, subject.encoder.own_template
    if subject.image_probe and subject.encoder.image_template != by_name(template).get("default"):
        # Chats with images were written by the processor's own template, whatever became of the tokenizer's.
        template = source.tokenizer().chat_template
    return code_and_processors(source, template)


def write_code_and_processors(subject: ExportSubject, folder: Path) -> None:
    copy_files(files := processor_files(subject), folder)
    save_args(subject, folder)
    values = subject.companions.read_json(PROCESSOR_TEMPLATE_FILE) if PROCESSOR_TEMPLATE_FILE in files else {}
    if source := values.get("chat_template"):
        # A processor takes this template over the tokenizer's.
        template = as_trained(subject.encoder.tokenizer, source, subject.recipe.system)
        if template != source:
            atomic.write_json(folder / PROCESSOR_TEMPLATE_FILE, values | {"chat_template": template})


def write_tokenizer(subject: ExportSubject, folder: Path) -> None:
    """Writes the tokenizer, reads it back and compares. config.json must be there already: it can choose the class."""
    if subject.encoder.has_own_template:
        tokenizer = copy.copy(subject.encoder.tokenizer)
        tokenizer.chat_template = as_chat_template(exported_templates(subject.encoder, subject.recipe.system))
    else:
        tokenizer = subject.source.tokenizer(subject.home)
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # tokenizers reports a full disk with a plain Exception.
        raise OSError(f"the tokenizer was not saved: {first_line(error)}") from error
    try:
        reloaded = replace(subject.source, name=str(folder), commit=None, original_llama=None).tokenizer()
    except InputError as error:
        raise verification_error(f"its tokenizer does not load: {first_line(error.__cause__ or error)}") from error
    text = " ".join([*(x.content for x in PROBE_TURNS), _AWKWARD_TEXT, *tokenizer.get_added_vocab()])
    checks = {
        "vocabulary": lambda x: x.get_vocab(),
        "chat template": lambda x: x.chat_template or None,
        "special tokens": lambda x: (x.bos_token_id, x.eos_token_id, x.pad_token_id, x.unk_token_id),
        "ids for a text": lambda x: x(text)["input_ids"],
    }
    for what, read in checks.items():
        if read(reloaded) != read(tokenizer):
            raise verification_error(f"its tokenizer differs in its {what}")
    if subject.encoder.has_own_template and subject.recipe.system is not None:
        _require_default_system(subject, reloaded)


def _require_default_system(subject: ExportSubject, exported: Tokenizer) -> None:
    question = Conversation(PROBE_TURNS[:1])
    try:
        expected = subject.encoder.prompt_ids(Conversation((*subject.trained.opening(), *question.turns)), set())
    except RowError as error:
        raise InputError(f"The system prompt cannot go in the export: {error}. Leave out --system.") from error
    encoder = Encoder(exported)
    # Texts are compared and not ids, since training spells out a control token that is typed in a turn, and other
    # programs do not.
    if exported.decode(encoder.prompt_ids(question, set())) != exported.decode(expected):
        raise verification_error("its chat template does not write the system prompt as training did")


def limits(subject: ExportSubject) -> list[str]:
    """What the export's users must supply themselves, since a transformers folder cannot hold it."""
    encoder = subject.encoder
    if not encoder.has_own_template:
        return ["neither the adapter nor its base has a chat template of its own, so the export has none."]
    if texts := [x for x in encoder.stops() if x not in encoder.tokenizer.convert_ids_to_tokens(encoder.stop_ids())]:
        endings = " or ".join(map(repr, texts))
        return [f"answers end with the text {endings}, which is no token. Pass it as a stop string."]
    return []


def _text_literal(text: str) -> str:
    """A Jinja expression for any text. Tags in the text are cut in two, since programs search templates for tags."""
    pieces = [f'"{piece.translate(_ESCAPES)}"' for piece in re.split(r"(?<=\{)(?=[%#{])|(?<=<)(?=\|)", text)]
    return f"([{', '.join(pieces)}] | join)" if pieces[1:] else pieces[0]


def exported_templates(encoder: Encoder, system: str | None) -> dict[str, str]:
    """The templates to export, by name. `system` is the prompt for chats that have none."""
    return {
        name: as_trained(encoder.tokenizer, source, system) if name in _TRAINED_TEMPLATES else source
        for name, source in by_name(encoder.own_template).items()
    }


def as_trained(tokenizer: Tokenizer, source: str, system: str | None) -> str:
    """The template `source` with a default system prompt, and any system role or generation prompt that it lacks."""
    template = Template(tokenizer, source, "the chat template")
    if header := template.missing_header:
        # Jinja drops a line break at a template's very end.
        source = source.removesuffix("\n") + f"{{{{ {_text_literal(header)} if add_generation_prompt else '' }}}}"
    if not template.keeps_system:
        source = _FOLD_SYSTEM + source
    if system is None:
        return source
    content = _text_literal(system)
    if template.form.content_in_parts:
        content = f"[{{'type': 'text', 'text': {content} }}]"
    return f"{content} ".join(DEFAULT_SYSTEM) + source
