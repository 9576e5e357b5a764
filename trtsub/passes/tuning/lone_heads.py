"""Spares attention with one head the Transposes that move its axis of heads.

They move no data. But with them and a batch that varies, TensorRT-RTX 1.7 fails to fuse the
attention when it builds for several targets.
"""

from trtsub.ir.index import Node
from trtsub.passes.tuning.attention import attentions
from trtsub.passes.tuning.editor import Editor

_OPSET = 13
_SWAP_HEADS_AND_TOKENS, _FOR_KEYS = [0, 2, 1, 3], [0, 2, 3, 1]


def unmoved_lone_heads(editor: Editor) -> None:
    splitting = set[str]()
    for attention in attentions(editor.graph):
        first, last = attention.products
        dims = editor.dims(last.outputs[0]) or ()
        if len(dims) == 4 and dims[1] == 1:
            splitting.update((*first.inputs, last.inputs[1]))
            _merge(editor, last)
    for name in splitting:
        while scaling := editor.graph.producer(name, "Div", "Mul"):
            name = scaling.inputs[0]
        if move := editor.graph.producer(name, "Transpose"):
            _split(editor, move)


def _split(editor: Editor, move: Node) -> None:
    """For [batch, tokens, depth] that is reshaped to one head, and then transposed."""
    reshape, order = editor.graph.producer(move.inputs[0], "Reshape"), move.attrs.get("perm")
    if not reshape or order not in (_SWAP_HEADS_AND_TOKENS, _FOR_KEYS):
        return
    x, before = reshape.inputs[0], editor.dims(reshape.inputs[0]) or ()
    if editor.dims(move.inputs[0]) == (*before[:2], 1, *before[2:]):
        patch = editor.instead_of(move, reshape, opset=_OPSET)
        x = patch.op("Transpose", x, perm=[0, 2, 1]) if order == _FOR_KEYS else x
        patch.op("Unsqueeze", x, [1], into=move.outputs[0])


def _merge(editor: Editor, product: Node) -> None:
    """For a result that is transposed back, and reshaped to [batch, tokens, depth]."""
    move = editor.only_reader(product.outputs[0], "Transpose")
    reshape = move and editor.only_reader(move.outputs[0], "Reshape")
    if not (move and reshape) or move.attrs.get("perm") != _SWAP_HEADS_AND_TOKENS:
        return
    before = editor.dims(product.outputs[0]) or ()
    if editor.dims(reshape.outputs[0]) == (before[0], *before[2:]):
        patch = editor.instead_of(reshape, move, opset=_OPSET)
        patch.op("Squeeze", product.outputs[0], [1], into=reshape.outputs[0])
