from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.corpus import read_corpus
from orchestrator.tasks.qa import Qa
from orchestrator.tasks.qa_metrics import compute_exact_match, compute_f1
from orchestrator.tasks.research import Research
from tests.mock_endpoints import serve_mock_endpoint
from tests.support import get_root_outputs, score_value, write_jsonl_rows
from tests.tasks.support import run_task_cells

ROW = {"question": "Who wrote it?", "answer": "Frank Lowy"}
TEXTS_BY_TITLE = {"Oak": "Oaks grow slowly.", "Book": "Frank Lowy wrote the book."}
NUMBERS = st.integers(1, 10**12)
TOKEN_LISTS = st.lists(st.text("bcdéखพ", min_size=3, max_size=6), min_size=1, max_size=3)


def load_qa_family(directory, row=ROW, family_class=Qa, **options):
    return family_class(SourceConfig(path=write_jsonl_rows(directory / "rows.jsonl", row), options=options), 0)


@pytest.mark.parametrize(
    ("gold", "correct_answer", "wrong_answer"),
    [
        ("The Beatles", "beatles!", "Beatles, Stones, Who"),
        ("1", 1, "21"),
        ("1.5", "1.5.", "15"),
        ("-3", -3, 3),
        ("A", "a", ""),
        (["Frank Lowy", "Lowy"], "lowy", ["Lowy"]),
        ({"value": "Paris", "aliases": ["Lutetia"]}, "Lutetia", None),
        ("F#", "f#", "F"),
        ("C++", "c++.", "C"),
        ("AB-", "AB−", "AB+"),
        ("B-", "b-", "B"),
        ("Vitamin A", "vitamin a", "Vitamin"),
        ("A minor", "a minor", "minor"),
        ("a violin", "Violin", "viola"),
        ("HER2-", "her2−", "HER2"),
        ("6'2", "6’2", "62"),
        ("≥7", "≥ 7", "≤7"),
        ("2/12/1990", "2/12/1990.", "21/2/1990"),
        ("1914–1918", "1914 - 1918", "19141918"),
        ("12%", "12 percent", "12"),
        ("10³", "10^3", "103"),
        ("कमल", "कमल।", "कोमल"),
        ("ป่า", " ป่า ", "ปา"),
        ("Bogotá", "Bogota\u0301", "Bogot"),
        ("21", 21.0, 2.1),
        ("2.50", 2.5, 25),
        ("3.10", "3.10", "3.1"),
        ("$1,300", 1300, "€1,300"),
        ("Anne-Marie Duff", "Anne Marie Duff", "Anne Duff"),
        ("U.S.A.", "USA", "US"),
        ("J. M. Barrie", "J.M. Barrie", "Barrie"),
        ("yes", True, False),
        ("Oslo", r"\boxed{\text{Oslo}}", r"\boxed{Oslo} \boxed{Bergen}"),
        ("Oslo", "**Oslo**", "Oslo or Bergen"),
    ],
)
def test_exact_match_accepts_only_equivalent_answers(tmp_path, gold, correct_answer, wrong_answer):
    family = load_qa_family(tmp_path, ROW | {"answer": gold})
    assert score_value(family, family.train[0], correct_answer) == 1
    assert score_value(family, family.train[0], wrong_answer) == 0


@given(NUMBERS)
def test_number_matches_in_each_format(number):
    for prediction in (f"{number:,}", f"{number}.0", f"{number}.", f"({number})"):
        assert compute_exact_match(prediction, str(number)) == 1


@given(NUMBERS, st.sampled_from(["-{}", "−{}", "<{}", "{}%", "{}+", "{}!", "{}.5", "1/{}", "{}0", "0.{}"]))
def test_number_with_an_added_sign_or_digit_gets_no_credit(number, template):
    assert compute_f1(template.format(number), str(number)) == 0


@given(TOKEN_LISTS)
def test_exact_match_ignores_case_hyphens_and_articles(tokens):
    gold = " ".join(tokens)
    for prediction in (gold.upper(), "-".join(tokens), f'"The {gold}."'):
        assert compute_exact_match(prediction, gold) == 1


@given(TOKEN_LISTS, st.sampled_from("\u093f\u0e49+#"))
def test_exact_match_fails_with_an_added_combining_mark_or_symbol(tokens, mark):
    gold = " ".join(tokens)
    assert compute_exact_match(gold + mark, gold) == 0


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [
        ("Type O+ blood", {"exact_match": 0, "f1": 2 / 3, "squad_exact_match": 1, "squad_f1": 1}),
        ("Anne Marie Duff", {"exact_match": 1, "f1": 1, "squad_exact_match": 0, "squad_f1": 0.4}),
    ],
)
def test_squad_metrics_are_reported_with_the_reward_metrics(tmp_path, prediction, expected):
    family = load_qa_family(tmp_path, ROW | {"answer": ["type O- blood", "Anne-Marie Duff"]})
    assert family.measures(family.train[0], prediction) == pytest.approx(expected)


def test_f1_metric_gives_partial_credit(tmp_path):
    family = load_qa_family(tmp_path, metric="f1")
    assert score_value(family, family.train[0], "Lowy") == pytest.approx(2 / 3)


def test_f1_gives_no_partial_credit_for_yes_or_no():
    assert compute_f1("yes or no", "yes") == 0


@given(st.text(), st.text(min_size=1).filter(lambda text: text.split() and text.isprintable()))
def test_f1_lies_between_exact_match_and_one(prediction, gold):
    assert compute_exact_match(prediction, gold) <= compute_f1(prediction, gold) <= compute_f1(gold, gold) == 1


@pytest.mark.parametrize(
    "passage_columns",
    [
        {"context": {"title": list(TEXTS_BY_TITLE), "sentences": [[text] for text in TEXTS_BY_TITLE.values()]}},
        {"context": [[title, [text]] for title, text in TEXTS_BY_TITLE.items()]},
        {"paragraphs": [{"title": title, "paragraph_text": text} for title, text in TEXTS_BY_TITLE.items()]},
        {"passages": str(list(TEXTS_BY_TITLE.values()))},
    ],
)
def test_passages_of_a_row_are_searchable(sandbox, tmp_path, passage_columns):
    family = load_qa_family(tmp_path, ROW | passage_columns)
    assert not family.unfit
    assert run_task_cells(sandbox, family, "(hit,) = search('who wrote')\nfinish(read(hit['id'])[:10])").success == 1


def test_corpus_directory_may_mix_text_files_and_row_files(sandbox, tmp_path):
    corpus_directory = tmp_path / "corpus"
    corpus_directory.mkdir()
    (corpus_directory / "long.txt").write_text("filler " * 250 + TEXTS_BY_TITLE["Book"])
    write_jsonl_rows(corpus_directory / "more.jsonl", {"contents": TEXTS_BY_TITLE["Oak"]})
    family = load_qa_family(tmp_path, family_class=Research, corpus=str(corpus_directory))
    assert not family.unfit
    results = run_task_cells(sandbox, family, "finish(search('lowy oaks') + search('the'))").nodes[0].value
    assert sorted(len(result["text"].split()) for result in results) == [3, 55]


def test_posed_question_searches_its_context():
    episode = Qa(SourceConfig(), 0).pose("Who?", ["Owls hunt.", "Ann saw it."])
    assert episode.tools["search"]("ann")[0]["id"] == 1


@pytest.mark.parametrize("context", [None, " ", [], {"rows": 3}, [1, 2], {"title": 1, "sentences": 2}])
def test_posed_question_without_passages_is_rejected(context):
    with pytest.raises(UsageError, match="give them as the context"):
        Qa(SourceConfig(), 0).pose("Who?", context)


@pytest.fixture
def index_cache_directory(tmp_path, monkeypatch):
    directory = tmp_path / "cache"
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(directory))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(directory))
    return directory


def write_large_corpus(path, document_numbers):
    rows = [{"title": f"t{number}", "text": f"owl {number} " + "padding" * 1000} for number in document_numbers]
    return Path(write_jsonl_rows(path, *rows))


def test_index_of_a_large_corpus_is_cached(tmp_path, index_cache_directory):
    path = write_large_corpus(tmp_path / "corpus.jsonl", range(700))
    results = read_corpus(path).search("owl 7")
    (cache_file,) = index_cache_directory.rglob("places.npy")
    modification_time = cache_file.stat().st_mtime_ns
    assert results[0]["id"] == 7
    assert read_corpus(path).search("owl 7") == results
    assert cache_file.stat().st_mtime_ns == modification_time


@pytest.mark.usefixtures("index_cache_directory")
def test_cached_index_is_not_used_after_the_corpus_changes(tmp_path):
    path = tmp_path / "corpus.jsonl"
    read_corpus(write_large_corpus(path, range(700)))
    corpus = read_corpus(write_large_corpus(path, reversed(range(700))))
    assert corpus.search("owl 7")[0]["id"] == 692


def test_oversized_document_is_rejected(tmp_path):
    with (tmp_path / "all.txt").open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(UsageError, match=r"all\.txt is over 64 MiB"):
        read_corpus(tmp_path)


def test_qa_without_passages_requires_closed_book(tmp_path):
    assert "closed_book=true" in load_qa_family(tmp_path).unfit
    assert not load_qa_family(tmp_path, closed_book=True).unfit


def test_research_cannot_run_closed_book(tmp_path):
    assert "search_url" in load_qa_family(tmp_path, family_class=Research, closed_book=True).unfit


@pytest.fixture(scope="module")
def service_family(tmp_path_factory):
    def handle_request(path, body, headers):
        if path == "/search":
            return 500 if body["query"] == "break" else {"results": [{"id": "b", "text": "Frank"}]}
        return {"text": TEXTS_BY_TITLE["Book"]} if body["id"] == "b" else 404

    with serve_mock_endpoint(handle_request) as url:
        yield load_qa_family(tmp_path_factory.mktemp("service"), family_class=Research, search_url=url)


def test_tools_query_the_search_service(sandbox, service_family):
    assert run_task_cells(sandbox, service_family, "finish(read(search('x')[0]['id'])[:10])").success == 1


def test_unknown_document_of_the_search_service_raises_in_the_cell(sandbox, service_family):
    assert "no document" in get_root_outputs(run_task_cells(sandbox, service_family, "read('c')"))[0]


def test_server_error_of_the_search_service_is_an_outage(sandbox, service_family):
    assert run_task_cells(sandbox, service_family, "search('break')").outage.startswith("search: status 500")
