# @package _group_
# The size of fairseq's IWSLT'14 German-English model.
#
#   fairseq-hydra-train --config-dir configs --config-name iwslt task.data=data-bin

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
  _name: moe_transformer_iwslt_de_en
  moe_expert_count: 8
  moe_freq: 2
  moe_top_k: 2
  dropout: 0.3
  share_decoder_input_output_embed: true

criterion:
  _name: moe_label_smoothed_cross_entropy
  label_smoothing: 0.1
  moe_gate_loss_wt: 0.01

optimizer:
  _name: adam
  adam_betas: (0.9, 0.98)
  weight_decay: 0.0001

lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 4000

optimization:
  lr: [0.0005]
  max_update: 50000

checkpoint:
  keep_last_epochs: 10
