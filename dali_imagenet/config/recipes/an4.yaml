# A Deep Speech 2 LSTM on the AN4 recordings, trained with CTC and scored by word error rate.
# Source: HKBU-HPML/OMGS-SGD, exp_configs/lstman4.conf and dl_trainer.py.
# Published: nothing to reproduce. Those files state no error rate.
# Differences: batches are shuffled, not grouped by length. Errors are pooled, not averaged by utterance.
modality: speech
arch: lstman4
epochs: 100
batch_size: 4
lr: 2.0e-4
lr_step_size: 1
lr_gamma: 0.990099  # 1 / 1.01
momentum: 0.9
weight_decay: 1.0e-4
clip_grad: 400
