# Every setting of this run, given or derived. Run it again with: gptcli train -c config.yaml
data:
  path:
  - /tmp/tmpaogkzyvq/rows.jsonl
  format: auto
  documents: file
  text_field: text
  label_field: who
  control_tokens: false
tokenizer: {}
model:
  layers: 2
  context: 32
  dropout: 0.0
  future_tokens: 0
train:
  device: cpu
  reward_timeout: 60.0
  from: /tmp/tmpaogkzyvq/base
  lora_dropout: 0.0
  dpo_beta: 0.1
  teacher_share: 0.9
  heads_only: false
  steps: 8
  patience: 0
  batch_size: 16
  optimizer: adamw
  lr: 0.002
  lr_scale: 1.0
  weight_decay: 0.0
  warmup: 0.06
  cooldown: 0.9
  clip: 1.0
  average: 0.0
  token_splitting: 0.0
  token_noise: 0.0
  engine: auto
  precision: fp32
  compile: auto
  activation_checkpointing: false
  tensorboard: false
  eval_every: 3
  seed: 0
