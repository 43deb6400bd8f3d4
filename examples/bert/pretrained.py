"""A BERT folder as transformers writes it: its configuration, tokenizer and weights."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from common.console import BadInput
from common.folder import Settings, Shapes, Stored, check_weights, open_weights, save, tie
from common.tokenizer import Tokenizer

from bert.masking import Specials
from bert.model import BERT, Config
from plait import safetensors

_DEFAULT_SIZES = {
    "vocab_size": 30522,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}
# With any other value of these, the model computes something that model.py does not.
_FIXED = {
    "model_type": "bert",
    "add_cross_attention": False,
    "is_decoder": False,
    "position_embedding_type": "absolute",
    "tie_word_embeddings": True,
}
_WORDS = "bert.embeddings.word_embeddings.weight"
_HEAD_BIAS = "cls.predictions.bias"
# A masked language model has no use for the next-sentence head, nor for a stored arange.
_UNUSED = re.compile(r"bert\.pooler\..*|cls\.seq_relationship\..*|.*\.position_ids")
_SPECIALS = ("[CLS]", "[SEP]", "[MASK]")


def _config_of(settings: Settings, dropout: float) -> Config:
    sizes = (settings.size(*each) for each in _DEFAULT_SIZES.items())
    vocabulary, positions, segments, width, hidden, layers, heads = sizes
    if width % heads:
        raise BadInput(
            f"{settings.path}: hidden_size {width} is not a multiple of num_attention_heads {heads}"
        )
    padding = settings.values.get("pad_token_id", 0)
    if padding is not None and not (type(padding) is int and 0 <= padding < vocabulary):
        raise settings.refusal("pad_token_id", "a token of the vocabulary")
    epsilon, gelu = settings.epsilon("layer_norm_eps", 1e-12), settings.gelu("hidden_act", "gelu")
    return Config(
        vocabulary, positions, segments, width, hidden, layers, heads,
        padding=padding, dropout=dropout, epsilon=epsilon, gelu=gelu,
    )  # fmt: skip


def _stored_as(config: Config) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The name in a file and the shape of each of the model's parameters."""
    width, hidden = config.width, config.hidden
    block = {
        "query": ("attention.self.query", (width, width)),
        "key": ("attention.self.key", (width, width)),
        "value": ("attention.self.value", (width, width)),
        "mix": ("attention.output.dense", (width, width)),
        "mix_norm": ("attention.output.LayerNorm", (width,)),
        "up": ("intermediate.dense", (hidden, width)),
        "down": ("output.dense", (width, hidden)),
        "down_norm": ("output.LayerNorm", (width,)),
    }
    layers = {
        f"blocks.{i}.{ours}": (f"bert.encoder.layer.{i}.{theirs}", shape)
        for i in range(config.layers)
        for ours, (theirs, shape) in block.items()
    }
    layers["embeddings.norm"] = ("bert.embeddings.LayerNorm", (width,))
    layers["head.dense"] = ("cls.predictions.transform.dense", (width, width))
    layers["head.norm"] = ("cls.predictions.transform.LayerNorm", (width,))
    table = "bert.embeddings.{}_embeddings.weight".format
    stored: dict[str, tuple[str, tuple[int, ...]]] = {
        "embeddings.words": (_WORDS, (config.vocabulary, width)),
        "embeddings.positions": (table("position"), (config.positions, width)),
        "embeddings.segments": (table("token_type"), (config.segments, width)),
        "head.bias": (_HEAD_BIAS, (config.vocabulary,)),
    }
    for ours, (theirs, shape) in layers.items():
        stored[f"{ours}.weight"] = (f"{theirs}.weight", shape)
        stored[f"{ours}.bias"] = (f"{theirs}.bias", shape[:1])
    return stored


def _match_weights(file: safetensors.TensorFile, shapes: Shapes) -> Stored:
    """The file's tensors under today's names, if they are exactly those that the model needs."""
    found: Stored = {}
    for key, stored in file.items():
        name = key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        if name in found:
            raise BadInput(f"{file.path} has both {found[name].name} and {key}")
        if not _UNUSED.fullmatch(name):
            found[name] = stored
    tie(found, "cls.predictions.decoder.weight", _WORDS)
    tie(found, "cls.predictions.decoder.bias", _HEAD_BIAS)
    if _HEAD_BIAS not in found:
        raise BadInput(f"{file.path} lacks {_HEAD_BIAS}, so it is not a masked language model")
    check_weights(file, found, shapes)
    return found


def _word_pieces(vocab_file: str) -> Any:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    options_file = Path(vocab_file).with_name("tokenizer_config.json")
    options = json.loads(options_file.read_bytes()) if options_file.exists() else {}
    tokenizer = Tokenizer(models.WordPiece(vocab_file, max_input_chars_per_word=100))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        strip_accents=options.get("strip_accents"),
        lowercase=options.get("do_lower_case", True),
    )
    return tokenizer


class Pretrained:
    """A folder whose files have been checked against each other. No weight is read until `load`."""

    def __init__(self, folder: Path, dropout: float = 0.0) -> None:
        self.settings = Settings(folder, _FIXED)
        self.config = _config_of(self.settings, dropout)
        stored = _stored_as(self.config)
        self._names = {ours: theirs for ours, (theirs, _) in stored.items()}
        self._shapes = dict(stored.values())
        self._weights = _match_weights(open_weights(folder), self._shapes)
        self.tokenizer = Tokenizer(
            folder,
            self.config.vocabulary,
            ("vocab.txt",),
            _word_pieces,
            ("[PAD]", "[UNK]", *_SPECIALS),
        )
        tokens = self.tokenizer.encode("".join(_SPECIALS)).tolist()
        if len(set(tokens)) != len(tokens) or len(tokens) != len(_SPECIALS):
            raise BadInput(f"the tokenizer in {folder} lacks one of {', '.join(_SPECIALS)}")
        self.specials = Specials(*tokens)

    def load(self, model: BERT) -> None:
        for name, parameter in model.named_parameters():
            self._weights[self._names[name]].load_into(parameter)

    def save(self, model: BERT, output: Path) -> None:
        """Writes a folder like this one, with the weights of `model`. All ranks call."""
        tensors = {self._names[name]: each for name, each in model.named_parameters()}
        save(output, self.settings, tensors, self._shapes)
