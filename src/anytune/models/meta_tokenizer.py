"""Meta's `tokenizer.model` as a transformers tokenizer: SentencePiece's file up to Llama 2, and tiktoken's after."""

import base64
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from anytune.errors import InputError, first_line

_SPACE = "\u2581"
# Llama 3's special tokens follow its ranks. These are their places among them; the others are reserved.
_SPECIAL_COUNT = 256
_LLAMA_3 = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
_LLAMA_3_1 = _LLAMA_3 | {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}
_STOPS = ("end_of_text", "eom_id", "eot_id")


class MetaTokenizer:
    """`is_3_1` is true from Llama 3.1 on, which named three more special tokens."""

    def __init__(self, file: Path, is_3_1: bool) -> None:
        self._file, self._named = file, _LLAMA_3_1 if is_3_1 else _LLAMA_3
        try:
            content = file.read_bytes()
            self.is_tiktoken = bool(re.match(rb"[A-Za-z0-9+/]+=* \d+\s", content))
            if self.is_tiktoken:
                self._lines = [line for line in content.splitlines() if line.strip()]
                self.size, self.bos_id = len(self._lines) + _SPECIAL_COUNT, len(self._lines)
                self.stop_ids = [self.bos_id + place for place, x in sorted(self._named.items()) if x in _STOPS]
            else:
                self._proto = _parsed(content)
                self.size, self.bos_id = len(self._proto.pieces), self._proto.trainer_spec.bos_id
                self.stop_ids = [self._proto.trainer_spec.eos_id]
        except ImportError as error:
            raise InputError(f"Reading '{file}' needs protobuf. Run 'pip install protobuf'.") from error
        except Exception as error:  # protobuf has errors of its own.
            raise InputError(
                f"'{file}' is neither SentencePiece's file nor tiktoken's: {first_line(error)}. Download it again."
            ) from error

    def build(self) -> Any:
        backend = self._from_ranks() if self.is_tiktoken else _from_pieces(self._proto)
        bos, eos = backend.id_to_token(self.bos_id), backend.id_to_token(self.stop_ids[0])
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, self.bos_id)]
        )
        unknown = {} if self.is_tiktoken else {"unk_token": backend.id_to_token(self._proto.trainer_spec.unk_id)}
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token=bos, eos_token=eos, clean_up_tokenization_spaces=False, **unknown
        )

    def _from_ranks(self) -> Tokenizer:
        from transformers.convert_slow_tokenizer import TikTokenConverter

        ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, self._lines)}
        if sorted(ranks.values()) != list(range(len(self._lines))):
            raise ValueError("its ranks have gaps or repeats")
        reserved = (f"reserved_special_token_{number}" for number in range(_SPECIAL_COUNT))
        special = [f"<|{self._named.get(place) or next(reserved)}|>" for place in range(_SPECIAL_COUNT)]
        # Its default pattern is Llama 3's.
        converter = TikTokenConverter(str(self._file), extra_special_tokens=special)
        # tiktoken's own reader keeps a copy for each path, and would give a replaced file's old tokens.
        converter.load_tiktoken_bpe = lambda _: ranks
        return converter.converted()


def _parsed(content: bytes) -> Any:
    from transformers.convert_slow_tokenizer import import_protobuf

    proto = import_protobuf().ModelProto.FromString(content)
    spec = proto.trainer_spec
    if not (proto.pieces and proto.HasField("normalizer_spec")):
        raise ValueError("it is empty or cut off")
    if spec.model_type not in (spec.BPE, spec.UNIGRAM) or min(spec.bos_id, spec.eos_id) < 0:
        raise ValueError("it is not BPE or Unigram with a start and an end token")
    return proto


def _from_pieces(proto: Any) -> Tokenizer:
    """transformers' own conversion orders merges by id, not by score, and so cuts runs of spaces otherwise."""
    from transformers.tokenization_utils_base import generate_merges

    spec, rules, pieces = proto.trainer_spec, proto.normalizer_spec, proto.pieces
    if spec.model_type == spec.BPE:
        ids = {x.piece: index for index, x in enumerate(pieces)}
        scores = {x.piece: x.score for x in pieces if x.type == x.NORMAL}
        merges = generate_merges({piece: ids[piece] for piece in scores}, scores)
        unknown = pieces[spec.unk_id].piece
        backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback))
    else:
        backend = Tokenizer(models.Unigram([(x.piece, x.score) for x in pieces], spec.unk_id, spec.byte_fallback))
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    # Meta encodes the text between special tokens apart, so each stretch of it gets the leading space.
    steps += [normalizers.Prepend(_SPACE)] * rules.add_dummy_prefix
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    unprefixed = [decoders.Strip(" ", left=1)] * rules.add_dummy_prefix
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *unprefixed]
    )
    whole = [x for x in pieces if x.type in (x.UNKNOWN, x.CONTROL, x.USER_DEFINED)]
    backend.add_tokens([AddedToken(x.piece, normalized=False, special=x.type != x.USER_DEFINED) for x in whole])
    return backend
