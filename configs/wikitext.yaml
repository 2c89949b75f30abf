# The quality protocol of docs/figures.md. Give vars.corpus, a folder with WikiText-2's wiki.valid.raw and wiki.test.raw.
name: wikitext
extends: yaqa.yaml
vars:
  corpus: ???
  data: ${vars.corpus}/wiki.valid.raw
  eval_data: ${vars.corpus}/wiki.test.raw
  samples: 128
  tokens: 256
steps:
  quantize:
    with: {within_groups: true}
