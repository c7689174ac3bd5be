"""Where each named data set lies, on this machine or a public one, and whom to credit."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from adapterbook.data.task import Kind
from adapterbook.errors import InputError

VARIABLE = "ADAPTERBOOK_DATA"
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_GITHUB = "https://raw.githubusercontent.com"
_LLM_ADAPTERS = f"{_GITHUB}/AGI-Edgerunners/LLM-Adapters/816657208af4db747803f87ba40a4c71383fed7a"
_SAPT = f"{_GITHUB}/circle-hit/SAPT/52a52b920324c656bdb6dac08e43dc600ba22f21/CL_Benchmark"


@dataclass(frozen=True)
class Source:
    """One named data set. Its files lie at ``ADAPTERBOOK_DATA/NAME/SPLIT.parquet``.

    ``hub`` and ``urls`` give the whole set. For the book's rows of it, see ``samples.py``.
    """

    kind: Kind
    metric: str
    credit: str
    #: Our name for each column, and the source's.
    columns: Mapping[str, str]
    #: The hub's id for the set, then its configuration if it has one.
    hub: tuple[str, ...] = ()
    #: The authors' JSON file for each split, and which of ``copies.READERS`` reads it.
    urls: Mapping[str, str] = field(default_factory=dict)
    reader: str = "llm_adapters"
    #: The source's names for the splits that we train and test on. Some sets have only one.
    train: str | None = "train"
    test: str | None = "test"
    #: Keep only this many of the source's classes, from the first.
    classes: int | None = None


def _images(credit: str, *hub: str, image: str = "image", label: str = "label") -> Source:
    return Source("image_classification", "accuracy", credit, {"image": image, "label": label}, hub)


def _glue(name: str, credit: str, *texts: str, metric: str = "accuracy") -> Source:
    """GLUE's test labels are secret, so its validation split is our test split."""
    kind: Kind = "regression" if metric == "pearson" else "text_classification"
    columns = {**dict(zip(("text", "text_pair"), texts, strict=False)), "label": "label"}
    credit = f"{credit}; Wang et al. 2019 (GLUE)"
    return Source(kind, metric, credit, columns, ("nyu-mll/glue", name), test="validation")


def _arithmetic(
    credit: str, train: str | None = None, test: str | None = None, metric: str = "number_accuracy"
) -> Source:
    """``answer`` is the worked solution to learn, and ``references`` holds the final answer."""
    paths = {"train": train, "test": test and f"dataset/{test}/test.json"}
    return Source(
        "generation",
        metric,
        f"{credit}; Hu et al. 2023 (LLM-Adapters, ODC-By)",
        {"text": "instruction", "answer": "output", "references": "answer"},
        urls={split: f"{_LLM_ADAPTERS}/{path}" for split, path in paths.items() if path},
        train=train and "train",
        test=test and "test",
    )


def _sapt(folder: str, task: str, metric: str, credit: str) -> Source:
    columns = {"instruction": "instruction", "text": "input", "answer": "output"}
    if folder == "SuperNI":
        columns["references"] = "references"
    urls = {split: f"{_SAPT}/{folder}/{task}/{split}.json" for split in ("train", "test")}
    credit = f"{credit}; Zhao et al. 2024 (SAPT)"
    return Source("generation", metric, credit, columns, urls=urls, reader=folder.lower())


_SUPERNI = {
    1572: "task1572_samsum_summary",
    363: "task363_sst2_polarity_classification",
    1290: "task1290_xsum_summarization",
    181: "task181_outcome_extraction",
    2: "task002_quoref_answer_generation",
    1510: "task1510_evalution_relation_extraction",
    639: "task639_multi_woz_user_utterance_generation",
    1729: "task1729_personachat_generate_next",
    73: "task073_commonsenseqa_answer_generation",
    1590: "task1590_diplomacy_text_generation",
    748: "task748_glucose_reverse_cause_event_detection",
    511: "task511_reddit_tifu_long_text_summarization",
    591: "task591_sciq_answer_generation",
    1687: "task1687_sentiment140_classification",
    875: "task875_emotion_classification",
}
_SECOND = (748, 73, 1590, 639, 1572, 1687, 591, 363, 1510, 1729, 181, 511, 2, 1290, 875)
_FOURTH = "yelp amazon mnli cb copa qqp rte imdb sst2 dbpedia agnews yahoo multirc boolq wic"
_FIFTH = "mnli cb wic copa qqp boolq rte imdb yelp amazon sst2 dbpedia agnews multirc yahoo"

#: Sequences of named sets, numbered as in SAPT's scripts. PFD's paper calls order 5 order 3.
ORDERS = {
    "superni/order_1": [f"superni/{task}" for task in _SUPERNI.values()],
    "superni/order_2": [f"superni/{_SUPERNI[number]}" for number in _SECOND],
    "long_sequence/order_4": [f"long_sequence/{task}" for task in _FOURTH.split()],
    "long_sequence/order_5": [f"long_sequence/{task}" for task in _FIFTH.split()],
}

_PAIR = ("sentence1", "sentence2")
_MAWPS = "Koncel-Kedziorski et al. 2016"

SOURCES = {
    "cifar100": _images("Krizhevsky 2009", "uoft-cs/cifar100", image="img", label="fine_label"),
    "gtsrb": _images("Stallkamp et al. 2011", "tanganke/gtsrb"),
    "gtsrb_original": _images("Stallkamp et al. 2011", "tanganke/gtsrb"),
    "omniglot": _images("Lake et al. 2015"),
    "dtd10": replace(_images("Cimpoi et al. 2014", "tanganke/dtd"), classes=10),
    "dtd10_original": replace(_images("Cimpoi et al. 2014", "tanganke/dtd"), classes=10),
    "dtd": _images("Cimpoi et al. 2014", "tanganke/dtd"),
    "cifar10": _images("Krizhevsky 2009", "uoft-cs/cifar10", image="img"),
    "resisc45": _images("Cheng et al. 2017", "tanganke/resisc45"),
    "eurosat": _images("Helber et al. 2019", "tanganke/eurosat"),
    "food101": replace(_images("Bossard et al. 2014", "ethz/food101"), test="validation"),
    "oxford_pets": _images("Parkhi et al. 2012", "timm/oxford-iiit-pet"),
    "stanford_cars": _images("Krause et al. 2013", "tanganke/stanford_cars"),
    "sun397": _images("Xiao et al. 2010", "tanganke/sun397"),
    "banking77": Source(
        "text_classification",
        "accuracy",
        "Casanueva et al. 2020 (CC BY 4.0)",
        {"text": "text", "label": "label"},
        ("legacy-datasets/banking77",),
    ),
    "glue/cola": _glue("cola", "Warstadt et al. 2019", "sentence", metric="matthews"),
    "glue/sst2": _glue("sst2", "Socher et al. 2013", "sentence"),
    "glue/mrpc": _glue("mrpc", "Dolan and Brockett 2005", *_PAIR),
    "glue/rte": _glue("rte", "Dagan et al. 2006", *_PAIR),
    "glue/qnli": _glue("qnli", "Rajpurkar et al. 2016", "question", "sentence"),
    "glue/qqp": _glue("qqp", "Iyer et al. 2017", "question1", "question2"),
    "glue/stsb": _glue("stsb", "Cer et al. 2017", *_PAIR, metric="pearson"),
    "gsm8k/main": Source(
        "generation",
        "number_accuracy",
        "Cobbe et al. 2021",
        {"text": "question", "answer": "answer", "references": "answer"},
        ("openai/gsm8k", "main"),
    ),
    "metamathqa": Source(
        "generation",
        "stated_accuracy",
        "Yu et al. 2024",
        {"text": "query", "answer": "response", "references": "response"},
        ("meta-math/MetaMathQA",),
        test=None,
    ),
    "math": Source(
        "generation",
        "stated_accuracy",
        "Hendrycks et al. 2021",
        {"text": "problem", "answer": "solution", "references": "solution"},
        ("DigitalLearningGmbH/MATH-lighteval", "default"),
        train=None,
    ),
    "arithmetic/mawps": _arithmetic(
        _MAWPS, "dataset/mawps/trainset.json", "mawps", "equation_accuracy"
    ),
    "arithmetic/math_10k": _arithmetic("GSM8K, MAWPS and AQuA", "ft-training_set/math_10k.json"),
    "arithmetic/math_data": _arithmetic(
        "Questions from the test sets", "ft-training_set/math_data.json"
    ),
    "arithmetic/addsub": _arithmetic("Hosseini et al. 2014", test="AddSub"),
    "arithmetic/aqua": _arithmetic("Ling et al. 2017", test="AQuA"),
    "arithmetic/gsm8k": _arithmetic("Cobbe et al. 2021", test="gsm8k"),
    "arithmetic/multiarith": _arithmetic("Roy and Roth 2015", test="MultiArith"),
    "arithmetic/singleeq": _arithmetic("Koncel-Kedziorski et al. 2015", test="SingleEq"),
    "arithmetic/svamp": _arithmetic("Patel et al. 2021", test="SVAMP"),
    **{
        f"superni/{task}": _sapt(
            "SuperNI",
            task,
            "exact_match" if task.endswith("classification") else "rouge_l",
            "Wang et al. 2022 (Super-NaturalInstructions)",
        )
        for task in _SUPERNI.values()
    },
    **{
        f"long_sequence/{task}": _sapt(
            "Long_Sequence", task, "exact_match", "Razdaibiedina et al. 2023"
        )
        for task in _FOURTH.split()
    },
}

ALIASES = {"gsm8k": "gsm8k/main"}

#: Modules beside the notebooks, and the names that each one's ``load`` takes.
BESIDE_NOTEBOOKS = {
    "adapterbook.notebooks.coto.concepts": (
        "((dreambooth|dtd10)(_original)?|objects|styles)/.*|generated/(object|style)"
    ),
}


@dataclass(frozen=True)
class Suite:
    """Word problems: some sets to train on, and several to test on that count equally."""

    train: tuple[str, ...]
    tests: tuple[str, ...]
    metric: str
    #: What stands before each question.
    instruction: str = ""
    #: The sets whose solutions are cut down to their calculator's steps.
    chains: tuple[str, ...] = ()


_ALPACA = (
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request.\n\n### Instruction:"
)
_SEVEN = tuple(
    f"arithmetic/{name}"
    for name in ("multiarith", "gsm8k", "addsub", "aqua", "singleeq", "svamp", "mawps")
)
_NUMERIC = tuple(name for name in _SEVEN if name != "arithmetic/aqua")
_MADE_UP = ("generated/small", "generated/large", "generated/choices")
SUITES = {
    "suites/equations": Suite(("arithmetic/mawps",), _SEVEN, "equation_accuracy"),
    "suites/chains": Suite(
        ("gsm8k/main", "arithmetic/mawps"), _NUMERIC, "chain_accuracy", chains=("gsm8k/main",)
    ),
    "suites/math_10k": Suite(("arithmetic/math_10k",), _SEVEN, "number_accuracy", _ALPACA),
    "suites/metamath": Suite(("metamathqa",), ("gsm8k/main", "math"), "stated_accuracy", _ALPACA),
    "generated/equations": Suite(("generated/small",), _MADE_UP, "equation_accuracy"),
}


def members(name: str) -> list[str]:
    """Name the sets of a sequence: one of ``ORDERS``, or names of text tasks joined by ``+``."""
    return ORDERS.get(name) or [ALIASES.get(each, each) for each in name.split("+")]


def local_folder(name: str) -> Path | None:
    """Return the set's folder under ``ADAPTERBOOK_DATA``, if there is one."""
    root = os.environ.get(VARIABLE)
    if not root:
        return None
    if not Path(root).expanduser().is_dir():
        raise InputError(f"{VARIABLE} is {root}, which is not a folder. Correct it or unset it.")
    folder = Path(root).expanduser() / name
    return folder if folder.is_dir() else None


def listing(folder: Path) -> list[Path]:
    """Return a folder's own entries in order, without what systems and editors leave in it."""
    found = (p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _LITTER)
    return sorted(found)


def walk(folder: Path, seen: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files in a folder and in all folders below it."""
    real = folder.resolve()
    if not any(above.is_relative_to(real) for above in seen):  # a link may lead back up
        for entry in listing(folder):
            yield from walk(entry, seen | {real}) if entry.is_dir() else [entry]
