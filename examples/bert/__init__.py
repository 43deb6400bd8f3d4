"""Masked-language-model fine-tuning of BERT, as a graph."""
