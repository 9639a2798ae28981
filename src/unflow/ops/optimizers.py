"""Training steps, for the models that have a signature which learns."""

from __future__ import annotations

from unflow.core import prims as p
from unflow.core.values import Tensor
from unflow.ops.math import require_same_shape
from unflow.ops.registry import Ref, op
from unflow.ops.variables import read, update


def _descend(var: Ref, step: Tensor) -> Ref:
    value = read(var)
    require_same_shape(value, step)
    return update(var, value - step)


def _stored(slot: Ref, value: Tensor) -> Tensor:
    update(slot, value)
    return value


@op("ApplyGradientDescent", "ResourceApplyGradientDescent", effect=True)
def ApplyGradientDescent(var: Ref, alpha: Tensor, delta: Tensor) -> Ref:
    return _descend(var, alpha * delta)


@op("ApplyMomentum", "ResourceApplyMomentum", effect=True)
def ApplyMomentum(
    var: Ref, accum: Ref, lr: Tensor, grad: Tensor, momentum: Tensor, *, use_nesterov: bool = False
) -> Ref:
    velocity = _stored(accum, read(accum) * momentum + grad)
    return _descend(var, grad * lr + velocity * momentum * lr if use_nesterov else velocity * lr)


@op(effect=True)
def ResourceApplyKerasMomentum(
    var: Ref, accum: Ref, lr: Tensor, grad: Tensor, momentum: Tensor, *, use_nesterov: bool = False
) -> Ref:
    velocity = _stored(accum, read(accum) * momentum - grad * lr)
    return _descend(var, grad * lr - velocity * momentum if use_nesterov else -velocity)


@op("ApplyAdagrad", "ResourceApplyAdagrad", effect=True)
def ApplyAdagrad(var: Ref, accum: Ref, lr: Tensor, grad: Tensor, *, update_slots: bool = True) -> Ref:
    return ApplyAdagradV2(var, accum, lr, p.constant(0, lr.dtype), grad, update_slots=update_slots)


@op("ApplyAdagradV2", "ResourceApplyAdagradV2", effect=True)
def ApplyAdagradV2(
    var: Ref, accum: Ref, lr: Tensor, epsilon: Tensor, grad: Tensor, *, update_slots: bool = True
) -> Ref:
    squares = _stored(accum, read(accum) + grad * grad) if update_slots else read(accum)
    return _descend(var, grad * lr / (p.sqrt(squares) + epsilon))


@op("ApplyRMSProp", "ResourceApplyRMSProp", effect=True)
def ApplyRMSProp(
    var: Ref, ms: Ref, mom: Ref, lr: Tensor, rho: Tensor, momentum: Tensor, epsilon: Tensor, grad: Tensor
) -> Ref:
    squares = _stored(ms, read(ms) + (grad * grad - read(ms)) * p.subtract(1, rho))
    return _descend(var, _stored(mom, read(mom) * momentum + grad * lr / p.sqrt(squares + epsilon)))


@op("ApplyAdam", "ResourceApplyAdam", effect=True)
def ApplyAdam(
    var: Ref,
    m: Ref,
    v: Ref,
    beta1_power: Tensor,
    beta2_power: Tensor,
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    *,
    use_nesterov: bool = False,
) -> Ref:
    rate = lr * p.sqrt(p.subtract(1, beta2_power)) / p.subtract(1, beta1_power)
    mean = _stored(m, read(m) + (grad - read(m)) * p.subtract(1, beta1))
    squares = _stored(v, read(v) + (grad * grad - read(v)) * p.subtract(1, beta2))
    direction = grad * p.subtract(1, beta1) + beta1 * mean if use_nesterov else mean
    return _descend(var, direction * rate / (p.sqrt(squares) + epsilon))
