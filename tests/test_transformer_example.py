"""The translation example's parts: settings, readers, batches, the model and the search."""

import importlib
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ROOT

EXAMPLE = ROOT / "examples" / "transformer_nist"
SPECIAL = ["_GO", "_EOS", "_UNK"]
START, END = 0, 1
LINES = "a b\tb\nc\ta z c\n"


@pytest.fixture(scope="module")
def nist():
    """The example's modules, hidden from other examples, whose modules may have their names."""
    names = [path.stem for path in EXAMPLE.glob("*.py")]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        for name in names:
            patch.delitem(sys.modules, name, raising=False)
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
        for name in names:
            del sys.modules[name]


@pytest.fixture
def read(nist, tmp_path):
    def read(text, *share, words="_GO\n_EOS\n_UNK\na\nb\nc\n", pattern="part-*"):
        (tmp_path / "dict").write_bytes(words.encode())
        (tmp_path / "part-0").write_bytes(text.encode(errors="surrogateescape"))
        vocabulary = nist.corpus.Vocabulary.read(tmp_path / "dict", SPECIAL)
        return nist.corpus.read_corpus(str(tmp_path / pattern), [vocabulary] * 2, 8, *share)

    return read


def ids(sentences):
    padded, mask = sentences.pad(np.arange(len(sentences)))
    return [row[real].tolist() for row, real in zip(padded, mask, strict=True)]


def test_pairs_are_typed_and_win_over_the_preset(nist):
    groups = (nist.settings.ModelSettings, nist.settings.TrainSettings)
    words = ["n_layer", "3", "preset", "small", "lookahead", "False", "model_dir", "1+1"]
    given = {"n_layer": 3, "lookahead": False, "model_dir": "1+1"}
    assert nist.settings.parse_pairs(words, *groups) == nist.settings.PRESETS["small"] | given


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("n_layers 2", "no setting 'n_layers'. The nearest is 'n_layer'"),
        ("n_layer 1+1", "n_layer must be a whole number"),
        ("n_layer 0", "n_layer must be positive"),
        ("dropout nan", "dropout must be at least 0 and below 1"),
        ("weight_sharing no", "must be True or False"),
        ("n_head 2 d_model", "d_model has no value"),
        ("preset tiny", "no preset 'tiny'"),
    ],
)
def test_a_bad_setting_is_named(nist, words, cause):
    with pytest.raises(nist.settings.InputError, match=cause):
        nist.settings.parse_pairs(words.split(), nist.settings.ModelSettings)


def test_a_bom_crlf_and_blank_lines_change_nothing(read):
    words = "\ufeff_GO\r\n_EOS\r\n\r\n_UNK\r\na\r\nb\r\nc\r\n\r\n"
    for corpus in (read(LINES), read("\ufeff" + LINES.replace("\n", "\r\n \r\n"), words=words)):
        assert ids(corpus.source) == [[3, 4, END], [5, END]]
        assert ids(corpus.target) == [[4, END], [3, 2, 5, END]]
        assert "2 pairs, 0 dropped" in corpus.summary


def test_dropped_lines_are_counted_by_cause(read):
    summary = read(LINES + "a\nb\n\ta\na\tb\tc\n" + "a " * 8 + "\tb\n").summary
    causes = (
        "2 with no tab, 1 with an empty side, 1 with more than two columns, 1 over max_length 8"
    )
    assert f"2 pairs, 5 dropped ({causes})" in summary


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (LINES, {"pattern": "none-*"}, "no file matches .*none-"),
        (LINES, {"words": "_GO\n_UNK\n"}, "dict lacks the special token '_EOS'"),
        (LINES, {"words": "_GO 17\n"}, "line 1: '_GO 17' is more than one token"),
        ("a b\n", {}, "part-0 has no usable .* 1 dropped .1 with no tab"),
        ("\n", {}, "part-0 has no usable .* it is empty"),
        ("a\t\udcff\n", {}, "part-0 is not UTF-8"),
    ],
)
def test_an_unusable_file_is_named(nist, read, text, options, cause):
    with pytest.raises(nist.settings.InputError, match=cause):
        read(text, **options)


def test_one_file_is_dealt_out_over_all_trainers(read):
    text = "".join(f"{'a ' * length}\tb\nbad\n" for length in range(1, 6))
    shares = [read(text, index, 3).source.lengths().tolist() for index in range(3)]
    assert shares == [[2, 5], [3, 6], [4]]


@pytest.mark.parametrize("sort_type", ["pool", "global", "none"])
def test_a_sweep_has_each_line_once_in_full_token_batches(nist, read, sort_type):
    corpus = read("".join(f"{'a ' * (n % 7 + 1)}\t{'b ' * (n % 5 + 1)}\n" for n in range(200)))
    lengths = np.maximum(corpus.source.lengths(), corpus.target.lengths())
    options = {"batch_size": 40, "sort_type": sort_type, "pool_size": 64, "shuffle_batch": False}
    batches = nist.batching.Batcher(**options).sweep(corpus)
    assert sorted(np.concatenate(batches)) == list(range(200))
    for rows, following in itertools.pairwise(batches):
        longest = lengths[rows].max()
        assert longest * len(rows) < 40 <= max(longest, lengths[following[0]]) * (len(rows) + 1)


@pytest.mark.parametrize(("cap", "count"), [(None, 4), (9, 4), (3, 3)])
def test_a_pass_goes_on_from_where_the_last_one_ended(nist, read, cap, count):
    corpus, batcher = read(LINES * 2), nist.batching.Batcher(batch_size=1)
    passes = nist.batching.passes(corpus, batcher, nist.team.Solo(), cap)
    seen = [rows.item() for _ in range(3) for rows in next(passes)]
    sweeps = [rows.item() for number in range(3) for rows in batcher.sweep(corpus, number)]
    assert seen == sweeps[: 3 * count]


def test_async_trainers_of_any_speed_train_each_line_once(nist, read):
    corpus, batcher = read(LINES * 20), nist.batching.Batcher(batch_size=1)
    teams = [SimpleNamespace(shares_queue=True, index=i, size=3, global_step=7) for i in range(3)]
    queues = [next(nist.batching.passes(corpus, batcher, team, None)) for team in teams]
    in_hand, trained = [next(queue) for queue in queues], []
    for index in [0, 0, 1, 0, 0, 1, 0, 2] * 9:
        if in_hand[index] is not None:
            trained.append(in_hand[index].item())
            teams[index].global_step = 7 + len(trained)
            in_hand[index] = next(queues[index], None)
    assert sorted(trained) == list(range(40))


def test_prepare_keeps_linked_sentences_on_one_side_of_the_split(nist, tmp_path):
    text = "".join(
        f"It's {n}.\t是{n}。\tCC\r\nIt's {n}!\t对{n}。\tCC\r\nYes {n}\t对{n}。\tCC\r\n\r\n"
        for n in range(30)
    )
    (tmp_path / "text").write_bytes(("\ufeff" + text).encode())
    pairs = nist.prepare.read_pairs(tmp_path / "text", [2, 1])
    assert pairs[0] == ("是 0 。", "it 's 0 .")
    sets = nist.prepare.split(pairs, {"test": 10, "val": 6}, seed=0)
    numbers = [{source.split()[1] for source, _ in members} for members in sets.values()]
    assert [len(members) for members in sets.values()] == [9, 6, 75]
    assert list(map(len, numbers)) == [3, 2, 25]


def test_bleu_takes_any_number_of_references_for_a_line(nist, read, tmp_path):
    vocabulary = read(LINES).source.vocabulary
    (tmp_path / "test").write_text("a\tv w x y\n\nb\nc\tq r s t\tw  x y z\n")
    sources, references = nist.infer.read_test(str(tmp_path / "test"), vocabulary)
    assert ids(sources) == [[3, END], [4, END], [5, END]]
    bleu = nist.infer.describe_bleu(["v w x y", "not scored", "w x y z"], references)
    assert bleu.startswith("BLEU = 100.00")
    assert "on 2 of 3 lines" in bleu


@pytest.fixture
def model(nist):
    sizes = {"d_model": 15, "d_inner_hid": 9, "n_head": 2, "d_key": 4, "d_value": 6}
    model = nist.transformer.Transformer(nist.settings.ModelSettings(n_layer=2, **sizes), 9, 6)
    for name, parameter in model.named_parameters():
        if name.endswith("weight"):  # As initialised, it would only repeat its input.
            torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


@pytest.fixture
def sources():
    return torch.randint(9, (12, 6)), torch.arange(6) <= torch.arange(12)[:, None] // 2


def log_probs(model, source, tokens):
    """Of what follows each of the start token and `tokens`, with no cache, batch or padding."""
    prefix, mask = torch.tensor([[START, *tokens]]), torch.ones(1, len(source), dtype=torch.bool)
    return model(source[None], mask, prefix, torch.arange(len(tokens) + 1)).log_softmax(1).detach()


def test_cached_decoding_equals_uncached(model, sources):
    memory, prefix = model.encode(*sources), torch.randint(6, (12, 7))
    whole, cache = model.decode(prefix, memory)[0], None
    for position in range(7):
        state, cache = model.decode(prefix[:, position, None], memory, cache)
        torch.testing.assert_close(state[:, 0], whole[:, position], rtol=1e-4, atol=1e-3)


def test_a_beam_of_one_is_greedy(nist, model, sources):
    settings = nist.settings.DecodeSettings(beam_size=1, max_out_len=6)
    found = nist.beam.beam_search(model, *sources, START, END, settings)
    for source, mask, (best,) in zip(*sources, found, strict=True):
        tokens = []
        while len(tokens) < 6 and END not in tokens:
            tokens.append(1 + log_probs(model, source[mask], tokens)[-1, 1:].argmax().item())
        assert best.ids == [token for token in tokens if token != END]
    assert len({len(best.ids) for (best,) in found}) > 1, "all sentences left the batch at once"


def test_a_wide_beam_finds_the_best_of_all_sentences(nist, model, sources):
    settings = nist.settings.DecodeSettings(beam_size=100, n_best=4, max_out_len=3)
    sources = [part[::4] for part in sources]
    found = nist.beam.beam_search(model, *sources, START, END, settings)
    for source, mask, beam in zip(*sources, found, strict=True):
        scored = []
        for words in (w for n in range(4) for w in itertools.product(range(2, 6), repeat=n)):
            tokens = [*words, END][:3]
            chosen = log_probs(model, source[mask], tokens)[range(len(tokens)), tokens]
            scored.append((chosen.mean().item(), list(words)))
        best = sorted(scored, reverse=True)[:4]
        assert [(h.score, h.ids) for h in beam] == [(pytest.approx(s, 1e-3), w) for s, w in best]
