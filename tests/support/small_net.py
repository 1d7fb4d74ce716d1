"""A small network of dynamic size, with heads that can hide a wrong rewrite."""

from helpers import normal, parse

HEADS = {
    "plain": "y = Identity(logits)",
    "tiny": "y = Mul(logits, tiny)",
    "saturated": "big = Add(logits, peak)\n y = Softmax<axis = 1>(big)",
    "argmax": "big = Add(logits, peak)\n label = ArgMax<axis = 1>(big)\n y = Cast<to = 1>(label)",
}


def net(head="plain"):
    text = f"""g (float[n,3,h,w] x) => (float[n,?] y) {{
        padded = Pad<mode = "reflect">(x, pads)
        features = Conv(padded, kernel)
        active = LeakyRelu<alpha = 0.2>(features)
        shares = Softmax<axis = 1>(active)
        logits = ReduceMean<axes = [2, 3], keepdims = 0>(shares)
        {HEADS[head]}
    }}"""
    return parse(text, pads=[0, 0, 1, 1] * 2, kernel=normal(4, 3, 3, 3), tiny=1e-9, peak=[0.0, 500, 0, 0])
