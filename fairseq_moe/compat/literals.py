"""Keeps fairseq from running a setting as Python code, since settings come from checkpoints too."""

import ast
import sys
from typing import Any

from fairseq_moe.compat.patching import Substitute
from fairseq_moe.errors import SettingError

# Those that call `eval`, in either fairseq.
MODULES = """utils criterions.ctc data.audio.raw_audio_dataset data.codedataset models.fconv
    models.fconv_lm models.fconv_self_att models.hubert.hubert models.lightconv_lm
    models.multires_hubert.multires_hubert models.speech_to_text.s2t_wav_transformer
    models.transformer_lm models.wav2vec.wav2vec models.wav2vec.wav2vec2 optim.adafactor optim.adam
    optim.adamax optim.cpu_adam optim.fused_lamb"""
# With arithmetic, for settings such as "[(512, 3)] * 20".
SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Load),
    *(ast.UnaryOp, ast.UAdd, ast.USub, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div),
)


def literal(text: str) -> Any:
    tree = ast.parse(str.strip(text), mode="eval")  # Like `eval`, a TypeError for anything else.
    if not all(isinstance(node, SYNTAX) for node in ast.walk(tree)):
        raise SettingError(f"the setting {text!r} is code, which is never run; give a plain value.")
    return eval(compile(tree, "", "eval"), {"__builtins__": {}})


_loaded = (sys.modules.get(f"fairseq.{name}") for name in MODULES.split())
_read_literals_only = Substitute(tuple(filter(None, _loaded)), "eval", literal)
