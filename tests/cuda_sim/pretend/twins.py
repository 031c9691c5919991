"""CPU versions of the operators that torch has only for CUDA."""

import torch

aten = torch.ops.aten


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    parts = (input_gates, hidden_gates, input_bias, hidden_bias)
    admit, forget, candidate, emit = sum(part.float() for part in parts if part is not None).chunk(4, 1)
    gates = admit, forget, candidate, emit = (
        admit.sigmoid(),
        forget.sigmoid(),
        candidate.tanh(),
        emit.sigmoid(),
    )
    new_cell = forget * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, torch.cat(gates, 1)


def lstm_cell_backward(grad_hidden, grad_cell, cell, new_cell, gates, has_bias):
    admit, forget, candidate, emit = gates.float().chunk(4, 1)
    grad_hidden, grad_cell = (0 if grad is None else grad.float() for grad in (grad_hidden, grad_cell))
    squashed = new_cell.float().tanh()
    grad_cell = grad_cell + grad_hidden * emit * (1 - squashed**2)
    by_gate = [
        grad_cell * candidate * admit * (1 - admit),
        grad_cell * cell * forget * (1 - forget),
        grad_cell * admit * (1 - candidate**2),
        grad_hidden * squashed * emit * (1 - emit),
    ]
    grad_gates = torch.cat(by_gate, 1)
    return grad_gates, grad_cell * forget, grad_gates.sum(0) if has_bias else None


TWINS = {aten._thnn_fused_lstm_cell: lstm_cell, aten._thnn_fused_lstm_cell_backward_impl: lstm_cell_backward}
