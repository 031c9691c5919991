# A two-layer LSTM language model on Penn Treebank, scored by perplexity.
# Source: HKBU-HPML/OMGS-SGD, exp_configs/lstm.conf and dl_trainer.py.
# Published: nothing to reproduce. Those files state no perplexity.
# Differences: a batch continues the text of the last one, while the source shuffles its windows.
modality: text
arch: lstm
epochs: 100
batch_size: 20
lr: 22
lr_milestones: [63, 63, 80]  # the first drop is a hundredfold
momentum: 0
weight_decay: 0
clip_grad: 0.25
