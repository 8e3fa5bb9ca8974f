# Every setting of this run, given or derived. Run it again with: gptcli train -c config.yaml
data:
  path:
  - /tmp/tmpaogkzyvq/prompts.jsonl
  format: auto
  documents: file
  text_field: text
  prompts_only: true
  control_tokens: false
tokenizer: {}
model:
  context: 32
  dropout: 0.0
  future_tokens: 0
train:
  device: cpu
  reward:
  - python:low
  reward_timeout: 60.0
  from: /tmp/tmpaogkzyvq/base
  lora: 2
  lora_dropout: 0.0
  dpo_beta: 0.1
  teacher_share: 0.9
  group_size: 4
  max_tokens: 2
  temperature: 1.0
  heads_only: false
  steps: 6
  patience: 0
  batch_size: 1
  optimizer: adamw
  lr: 0.01
  lr_scale: 1.0
  weight_decay: 0.0
  warmup: 0.2
  cooldown: 0.5
  clip: 1.0
  average: 0.0
  token_splitting: 0.0
  token_noise: 0.0
  engine: auto
  precision: fp32
  compile: auto
  activation_checkpointing: false
  tensorboard: false
  eval_every: 4
  seed: 0
