"""A model's tokenizer, chat template and stop tokens, read as transformers reads them."""
