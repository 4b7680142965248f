# @package _group_
# Multi30k English to German. `make quality` runs it beside its dense baseline.

hydra:
  run:
    dir: .  # so that relative paths mean what they do in fairseq-train
  output_subdir: null

common:
  user_dir: fairseq_moe/entry/fairseq_moe_user_dir  # found in a checkout or in site-packages
  log_format: simple
  log_interval: 100

task:
  _name: translation
  data: ???

dataset:
  max_tokens: 4096

model:
  _name: moe_transformer_tiny
  moe_expert_count: 8
  moe_freq: 2
  moe_top_k: 2
  moe_eom: 0.2
  dropout: 0.25
  attention_dropout: 0.1
  share_all_embeddings: true
  encoder_normalize_before: true
  decoder_normalize_before: true

criterion:
  _name: moe_label_smoothed_cross_entropy
  label_smoothing: 0.1
  moe_gate_loss_wt: 0.01

optimizer:
  _name: adam
  adam_betas: (0.9, 0.98)
  weight_decay: 0.1

lr_scheduler:
  _name: polynomial_decay
  warmup_updates: 1000

optimization:
  lr: [0.005]
  max_update: 12000
  clip_norm: 1.0

checkpoint:
  keep_last_epochs: 10
