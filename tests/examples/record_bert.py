"""Makes BERT's part of data/. Run: .peers/bin/python tests/examples/record_bert.py"""

import json

import bert_reference
import torch
import transformers
from record import DATA, scramble


def make_tiny_bert(folder):
    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    words = ["[PAD]", "the", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rope", "and", ".", ","]
    words += [*letters, *(f"##{each}" for each in letters)]
    vocab = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(vocab), max_position_embeddings=24, hidden_size=12, intermediate_size=23,
        num_hidden_layers=2, num_attention_heads=3,
    )  # fmt: skip
    model = transformers.BertForMaskedLM(config)
    scramble(model)
    model.save_pretrained(folder)


if __name__ == "__main__":
    torch.manual_seed(0)
    make_tiny_bert(DATA / "tiny-bert")
    flags = {"steps": 10, "batch": 4, "sequence": 22, "lr": 0.01, "clip": 0.5}
    text = (DATA / "text.txt").read_text("utf-8")
    _, losses = bert_reference.finetune(DATA / "tiny-bert", text, **flags)
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    recorded = {"versions": versions, "flags": flags, "losses": losses}
    (DATA / "recorded-bert.json").write_text(json.dumps(recorded, indent=1) + "\n")
