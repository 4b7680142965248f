# @package _group_
# Transformer-base in fp16, at 32k tokens an update on one GPU. It needs a joined dictionary.
#
#   fairseq-hydra-train --config-dir configs --config-name base_fp16 task.data=data-bin

hydra:
  run:
    dir: .  # so that relative paths mean what they do in fairseq-train
  output_subdir: null

common:
  user_dir: fairseq_moe/entry/fairseq_moe_user_dir  # found in a checkout or in site-packages
  log_format: simple
  log_interval: 100
  fp16: true

task:
  _name: translation
  data: ???

dataset:
  max_tokens: 4096

model:
  _name: moe_transformer
  moe_expert_count: 8
  moe_freq: 2
  moe_top_k: 2
  dropout: 0.1
  share_all_embeddings: true

criterion:
  _name: moe_label_smoothed_cross_entropy
  label_smoothing: 0.1
  moe_gate_loss_wt: 0.01

optimizer:
  _name: adam
  adam_betas: (0.9, 0.98)
  weight_decay: 0.0

lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 4000

optimization:
  lr: [0.0007]
  update_freq: [8]
  max_update: 100000

checkpoint:
  keep_last_epochs: 10
