"""Writing a model in the formats of other engines. `registry`, `description` and `gguf_tokenizer` import no JAX."""
