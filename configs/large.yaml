# Quantizes a model of up to 70B to int4 with YAQA, on one card. The model and its sketch are never whole in memory.
# Give it text or finished chats: a model that does not fit on the card is slow to answer prompts.
name: large
vars:
  model: Qwen/Qwen3-8B
  data: hf://datasets/HuggingFaceTB/smoltalk/data/all/train-*
  eval_data: builtin:heldout   # read only by an `eval` step that you add, as in yaqa.yaml
  samples: 128   # calibration sequences
  tokens: 2048   # tokens in each sequence
resources: {gpu: any, cpu_fallback: true}
steps:
  quantize:
    lane: yaqa.quantize
    with:
      model: ${vars.model}   # read in place, a layer at a time, so no converted copy takes up the disk
      data: ${vars.data}
      samples: ${vars.samples}
      tokens: ${vars.tokens}
      # The MLP's wide output factor keeps only its diagonal blocks. docs/figures.md has the cost in KL.
      output_block: 4096
