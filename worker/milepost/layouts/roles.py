"""Classifies the files and directories of a run by their names: model, optimizer state, log, result, temporary."""

import re
from fnmatch import fnmatchcase

_MODEL_FORMATS = (
    r"pth?(\.tar)?|ckpt|safetensors|distcp|msgpack|keras|weights\.h5|pd(params|opt|ema|states)|state|nemo|gguf|onnx"
    r"|eqx|flax|caffemodel|solverstate|ocdbt|weights|data-\d+-of-\d+"
)
# Data sets come in these formats too.
_DATA_FORMATS = r"bin|np[yz]|pkl|pickle|joblib|h5|hdf5|zip|tar|index|pb|params|model|mdl|th|zarray"
_COMPRESSED = r"(\.(gz|tgz|bz2|lz4|lzma|lzo|xz|zst))?"
_MODEL_SUFFIX = re.compile(rf"\.({_MODEL_FORMATS}){_COMPRESSED}$")
_TENSOR_SUFFIX = re.compile(rf"\.({_MODEL_FORMATS}|{_DATA_FORMATS}){_COMPRESSED}$")
_NUMBERED_COPY = re.compile(rf"\.({_MODEL_FORMATS})(\.(ep|epoch|step|iter)?[-_]?(?P<number>\d{{1,15}}))+$")
_ANY_SUFFIX = re.compile(r"\.[a-zA-Z][a-zA-Z0-9]{0,4}$")
_TEXT_SUFFIX = re.compile(r"\.(json|jsonl|ya?ml|toml|txt|md|py|sh|cfg|ini|csv|jinja)$")
_MEDIA_SUFFIX = re.compile(r"\.(png|jpe?g|gif|webp|svg|pdf|html|mp[34]|wav|flac|ply|obj)$", re.IGNORECASE)
_LOGS = (
    *("*.log", "*.log.*", "*.out", "*.err", "*.csv", "*.tsv", "*.tsv.gz", "*.jsonl", "*tfevents*", "*.pt.trace.json*"),
    *("log", "log.*", "log[-_]*", "*[-_]log.*", "*[-_]log_*.txt", "stdout*", "stderr*"),
    *("*metrics.json", "scalars.json"),
)
_TRACKING = ("wandb", "mlruns", "mlartifacts", "mlflow.db", ".aim", ".neptune", ".cometml-runs", "swanlog", "dvclive")
_SYSTEM = ("lost+found", ".nfs*", ".fuse_hidden*", ".Trash*", ".DS_Store", "*.milepost")
_SNAPSHOTS = (".snapshot", ".snapshots", ".zfs")
_TOOLS = (".git", ".cache", ".ipynb_checkpoints", "__pycache__", "*.lock", "*.pid", ".*.swp")
# Files that tell a running job to stop or save. If they were restored, the next job would obey them too.
_SIGNALS = ("STOP", "stop", "PAUSE", "pause", "EXIT", "exit", "KILL", "kill", "ABORT", "abort", "SAVE")
_LOG_DIRECTORIES = ("log", "logs", "*[-_]logs", "runs", "tensorboard", "tb", "tfevents", "summaries")


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])", re.IGNORECASE)


MODEL = _words(r"models?|net|network|weights?|params|policy|agent|actor|critic|generator|lora|adapter|ema|unet")
OPTIMIZER = _words(r"opt|optim|optimizers?|pdopt|adamw?")
TRAINER_STATE = _words(
    r"states?|pdstates|sched(uler)?s?|scaler|rng|random|sampler|data_?(loader|reader)|trainer|meta(data)?|extra|progress"
    r"|custom_checkpoint"
)
ALSO_TRAINED = _words(r"ema|swa|avg|critic|value|discriminator|disc|do?|teacher|target|rollouts?|buffer")
VARIES = _words(r"rollouts?|buffer|metadata|replay|data|data_?loader|sampler|rng|random|ocdbt|history")
"""State whose size changes from save to save."""
_NOT_AN_OPTIMIZER = re.compile(r"model_(and_)?optim|opt-\d+(\.\d+)?[mb]", re.IGNORECASE)
_MARKER = _words(r"done|completed?|success|commit|finished|ok|info")
_SETTINGS = re.compile(r"config|args|hparams|\.(py|sh|md)$")
LAST = _words(r"last|latest")
CHECKPOINT = _words(r"(?<!custom_)checkpoints?|ckpts?|chkpn?ts?|snapshots?|resume")
BEST = _words(r"best")
BEST_OR_FINAL = _words(r"best|final")
BOOKMARK = _words(r"upload(ed)?|sync(ed)?|eval(uated)?|export(ed)?|converted|good|stable|wandb")
"""A note of how far some other job has got, as in `last_uploaded.txt`."""
INPUT = _words(r"init|initial|base|pretrained|teacher|ref|reference")
RESULT = _words(
    r"evals?|evaluations?|results?|metrics?|scores?|samples?|predictions?|preds?|generations?|images?|videos?|plots?"
    r"|embeddings|features|latents|logits|activations|vis|viz|readme|exports?|exported|merged|consolidated|unsharded|hf|onnx|gguf"
)
_UNFINISHED = _words(r"incomplete|unfinished|in[-_]?progress")
_TEMPORARY = _words(r"tmp|temp(?![-_=]?\d)|tempstate|partial|staging|reserving")
_RANDOM_TEMPORARY = re.compile(r"\.?tmp\w{6,8}|.*\.(part|tmp\w+)")
_BACKUP = _words(r"bak|backup|^old|(old|copy|keep|orig)(\.\w+)?$")
_CHECKPOINT_DIRECTORY = _words(
    r"checkpoints?|ckpts?|snapshots?|saves?|saved|models?|weights?|states?|actor|critic|policy|value|optim(izer)?s?"
)


def stem_of(name: str) -> str:
    return name[: match.start()] if (match := _TENSOR_SUFFIX.search(name) or _ANY_SUFFIX.search(name)) else name


def may_hold_tensors(path: str) -> bool:
    return bool(_TENSOR_SUFFIX.search(path))


def is_model_file(path: str) -> bool:
    """Whether a file holds a model. A format that data sets use too, such as `.npy`, needs a word such as `model`."""
    if _MODEL_SUFFIX.search(path) or path.rpartition("/")[2] in ("model", "weights"):
        return True
    words = (MODEL, OPTIMIZER, CHECKPOINT, BEST_OR_FINAL, LAST)
    return may_hold_tensors(path) and any(word.search(stem_of(path)) for word in words)


def number_of_copy(name: str) -> int | None:
    """Returns the last number in a name such as `model.pt.ep3.2000`, where numbers follow a model's suffix."""
    return int(match["number"]) if (match := _NUMBERED_COPY.search(name)) else None


def is_alias(name: str) -> bool:
    """Whether a name says which save it is by a word: last, latest, best or final."""
    return bool(LAST.search(name) or BEST_OR_FINAL.search(name))


def is_an_input(name: str) -> bool:
    """Whether a name is that of a model that training began from, such as `pretrained_model_1200000.pt`."""
    return bool(re.match(r"(pretrained|init|initial)[-_.]", name, re.IGNORECASE))


def is_text(path: str) -> bool:
    return bool(_TEXT_SUFFIX.search(path))


def has_known_suffix(path: str) -> bool:
    return any(suffix.search(path) for suffix in (_TENSOR_SUFFIX, _TEXT_SUFFIX, _MEDIA_SUFFIX))


def describes_a_save(path: str) -> bool:
    """Whether a small file beside a save is its settings or its marker, going by its name."""
    return bool(_SETTINGS.search(path) or _MARKER.search(path))


def is_result(path: str) -> bool:
    """Whether a path names something made from a checkpoint, such as scores, samples or an export."""
    return bool(RESULT.search(path) or _MEDIA_SUFFIX.search(path))


def is_temporary(path: str) -> bool:
    is_random = any(map(_RANDOM_TEMPORARY.fullmatch, path.split("/")))
    return bool(says_unfinished(path) or _TEMPORARY.search(path) or is_random)


def says_unfinished(name: str) -> bool:
    return bool(_UNFINISHED.search(name))


def without_temporary_suffix(name: str) -> str:
    return re.sub(r"\.(tmp|temp|part|partial|incomplete)\w*$", "", name)


def is_optimizer_state(path: str) -> bool:
    """Whether a path names optimizer state. The model `opt-125m` does not, nor need Megatron's `model_optim_rng.pt`."""
    return any(OPTIMIZER.search(name) and not _NOT_AN_OPTIMIZER.search(name) for name in path.split("/"))


def is_state(path: str) -> bool:
    """Whether a path names optimizer or trainer state, such as `optimizer.pt` or `trainer_state.json`."""
    is_named = is_optimizer_state(path) or (TRAINER_STATE.search(path) and not MODEL.search(path))
    return bool(is_named) and not _MEDIA_SUFFIX.search(path) and not _SETTINGS.search(path)


def is_kept_copy(name: str) -> bool:
    """Whether a name is hidden or marks a copy to keep, such as `best-step-20.pt`, and so is not a regular save's."""
    return bool(BEST_OR_FINAL.search(name) or _BACKUP.search(name)) or name.startswith(".")


def is_for_checkpoints(directory: str) -> bool:
    """Whether a directory's name says that the run's own checkpoints are in it, as `models` and `_actor` do."""
    return bool(_CHECKPOINT_DIRECTORY.search(directory)) and not (INPUT.search(directory) or is_kept_copy(directory))


def may_be_saved_to(name: str) -> bool:
    """Whether an entry of this name may be a checkpoint, or hold some."""
    has_a_sign = re.search(r"\d", name) or may_hold_tensors(name) or is_for_checkpoints(name) or LAST.search(name)
    return bool(has_a_sign) and not (is_ignored(name, False) or is_text(name) or is_result(name))


def is_ignored(name: str, is_directory: bool) -> bool:
    """Whether a name is ignored by default: logs, experiment trackers' data, and tools' and file systems' files."""
    is_log = not is_directory and not _MODEL_SUFFIX.search(name) and _matches(name, (*_LOGS, *_SIGNALS))
    return is_log or _matches(name, (*_TRACKING, *_SYSTEM, *_SNAPSHOTS, *_TOOLS))


def is_for_logs(directory: str) -> bool:
    """Whether a directory is named for logs. It is ignored unless it holds a model, as `lightning_logs` does."""
    return _matches(directory, _LOG_DIRECTORIES)


def _matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
