"""From text to vector or score over HTTP, against sentence-transformers on the same folder."""

import asyncio
import json
import os
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.agents.test_frameworks import OFFLINE
from tests.support import checkpoints, trained
from tests.support.pooling import add_stages, build_encoder, load

pytestmark = pytest.mark.slow

TEXTS = [
    "How long does the Bread bake?",
    "a",
    "  Bake it for an HOUR, at least.\n",
    "naïve café, 안녕하세요 [PAD] 🙂",
    "The night train leaves from platform nine. " * 60,
]
QUERY = "When does the train leave?"
TRUNCATE = {"truncate_prompt_tokens": -1}
PAIR_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def peer():
    import sentence_transformers

    return sentence_transformers


async def serving(fleet, model, **options):
    client = await fleet.serving(load(model, served_model_name="model", **options))
    return client.server


async def embed(fleet, server, **fields):
    create = fleet.openai(server).embeddings.create
    reply = await create(model="model", input=TEXTS, extra_body=TRUNCATE | fields)
    return np.array([entry.embedding for entry in reply.data])


async def score(fleet, server):
    body = {"model": "model", "queries": QUERY, "documents": TEXTS} | TRUNCATE
    reply = await fleet.openai(server).post("/score", body=body, cast_to=dict)
    return np.array([entry["score"] for entry in reply["data"]])


def predict(model):
    return model.predict([(QUERY, text) for text in TEXTS])


async def test_every_pooling_mode_and_stage(fleet, peer, tmp_path):
    from sentence_transformers.sentence_transformer import modules

    transformer = modules.Transformer(str(build_encoder(tmp_path / "bert")), max_seq_length=70)
    modes = modules.Pooling.POOLING_MODES
    stages = [
        modules.Pooling(52, modes, include_prompt=False),
        modules.Dense(52 * len(modes), 40),
        modules.Normalize(),
        modules.Dense(40, 24, bias=False, activation_function=None),
    ]
    prompts = {"query": "Find this: ", "document": "text: "}
    model = peer.SentenceTransformer(
        modules=[transformer, *stages], prompts=prompts, default_prompt_name="document"
    )
    model.save(str(tmp_path / "saved"), create_model_card=False)
    server = await serving(fleet, tmp_path / "saved")
    np.testing.assert_allclose(await embed(fleet, server), model.encode(TEXTS), atol=1e-5)
    queries = await embed(fleet, server, prompt_name="query")
    np.testing.assert_allclose(queries, model.encode_query(TEXTS), atol=1e-5)


@pytest.mark.parametrize("settings", [{"tokenizer_class": "XLMRobertaTokenizer"}, {}])
async def test_xlm_robertas_tokenizer_makes_no_token_of_a_last_space(
    fleet, peer, tmp_path, settings
):
    folder = build_encoder(tmp_path, "XLMRobertaModel", type_vocab_size=1)
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", "▁a", "▁cat"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    texts = ["a cat", "a cat ", " a\n\ncat\n"]
    server = await serving(fleet, folder)
    reply = await fleet.openai(server).embeddings.create(model="model", input=texts)
    expected = peer.SentenceTransformer(str(folder)).encode(texts)
    np.testing.assert_allclose([entry.embedding for entry in reply.data], expected, atol=1e-5)


@pytest.mark.parametrize(
    "files",
    [
        {"sentence_bert_config": {"do_lower_case": True, "max_seq_length": 50}},
        {"tokenizer_config": {"do_lower_case": True}},
        {"1_Pooling/config": {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}},
    ],
    ids=lambda files: next(iter(files)),
)
async def test_folders_of_earlier_releases(fleet, peer, embedder, tmp_path, files):
    folder = checkpoints.copy(embedder, tmp_path / "model", **files)
    expected = peer.SentenceTransformer(str(folder)).encode(TEXTS)
    np.testing.assert_allclose(
        await embed(fleet, await serving(fleet, folder)), expected, atol=1e-5
    )


@pytest.mark.parametrize("architecture", ["XLMRobertaModel", "RobertaForMaskedLM"])
async def test_an_encoder_without_stages(fleet, peer, tmp_path, architecture):
    build_encoder(tmp_path, architecture, type_vocab_size=1)
    model = peer.SentenceTransformer(str(tmp_path))
    model.max_seq_length = 198
    vectors = await embed(fleet, await serving(fleet, tmp_path))
    np.testing.assert_allclose(vectors, model.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize(("family", "token_types"), [("Bert", 2), ("XLMRoberta", 1)])
async def test_cross_encoders(fleet, peer, tmp_path, family, token_types):
    build_encoder(tmp_path, f"{family}ForSequenceClassification", type_vocab_size=token_types)
    model = peer.CrossEncoder(str(tmp_path), max_length=100)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    for folder, options in ((tmp_path, {"max_model_len": 100}), (tmp_path / "saved", {})):
        scores = await score(fleet, await serving(fleet, folder, **options))
        np.testing.assert_allclose(scores, predict(model), atol=1e-5)


@pytest.fixture
def padded_qwen3(qwen3, tmp_path):
    settings = {"pad_token": "<s>", "model_max_length": 120, "chat_template": PAIR_TEMPLATE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return checkpoints.copy(qwen3, tmp_path / "qwen3", tokenizer_config=settings)


async def test_a_qwen3_embedder(fleet, peer, padded_qwen3):
    """Laid out as Qwen3-Embedding is: no head, and no `model.` before a tensor's name."""
    file = padded_qwen3 / "model.safetensors"
    tensors = safetensors.torch.load_file(file)
    del tensors["lm_head.weight"]
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(bare, file)
    pooling = {"word_embedding_dimension": 64, "pooling_mode_lasttoken": True}
    add_stages(padded_qwen3, Pooling=pooling, Normalize={})
    expected = peer.SentenceTransformer(str(padded_qwen3)).encode(TEXTS)
    server = await serving(fleet, padded_qwen3, max_num_batched_tokens=64)
    np.testing.assert_allclose(await embed(fleet, server), expected, atol=1e-5)


async def test_a_qwen3_reranker(fleet, peer, padded_qwen3, tmp_path):
    from sentence_transformers.cross_encoder import modules

    transformer = modules.Transformer(
        str(padded_qwen3),
        transformer_task="text-generation",
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    model = peer.CrossEncoder(
        modules=[transformer, modules.LogitScore(true_token_id=91, false_token_id=80)],
        prompts={"web": "Judge it."},
        default_prompt_name="web",
    )
    model.save(str(tmp_path / "saved"), create_model_card=False)
    scores = await score(fleet, await serving(fleet, tmp_path / "saved"))
    np.testing.assert_allclose(scores, predict(model), atol=1e-5)


async def test_the_first_release_of_the_qwen3_reranker(fleet, qwen3):
    """It is a plain language model, and these are the overrides with which vLLM serves it."""
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    engine = load(qwen3, hf_overrides=overrides, served_model_name="model")
    frame = engine.describe()[1].pooling.frame
    assert frame.after.endswith("<think>\n\n</think>\n\n")
    scores = await score(fleet, (await fleet.serving(engine)).server)

    tokenizer = checkpoints.byte_level_tokenizer()
    ids = tokenizer.encode(frame.before + QUERY + frame.between + TEXTS[0] + frame.after).ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(qwen3)(torch.tensor([ids])).logits
    verdicts = logits[0, -1, [tokenizer.token_to_id("n"), tokenizer.token_to_id("y")]]
    assert scores[0] == pytest.approx(verdicts.softmax(0)[1].item(), abs=1e-5)


def downloaded(name):
    try:
        return huggingface_hub.snapshot_download(
            name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"{trained.NO_MODEL}: {name}: {error}")


async def embed_through_langchain(server, home):
    if not os.environ.get("AGENTS_PYTHON"):
        pytest.skip("AGENTS_PYTHON is not set")
    process = await asyncio.create_subprocess_exec(
        *(os.environ["AGENTS_PYTHON"], Path(__file__).with_name("langchain_client.py"), server.url),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=OFFLINE | {"HOME": str(home)},
    )
    output, _ = await process.communicate(json.dumps(TEXTS).encode())
    return json.loads(output)


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
async def test_trained_embedders(fleet, peer, tmp_path, name):
    folder = downloaded(name)
    server = await serving(fleet, folder, kernels="cpu")
    vectors = await embed(fleet, server)
    np.testing.assert_allclose(vectors, peer.SentenceTransformer(folder).encode(TEXTS), atol=1e-5)
    np.testing.assert_array_equal(await embed_through_langchain(server, tmp_path), vectors)


async def test_a_trained_reranker(fleet, peer):
    folder = downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")
    scores = await score(fleet, await serving(fleet, folder, kernels="cpu"))
    np.testing.assert_allclose(scores, predict(peer.CrossEncoder(folder)), atol=1e-4, rtol=0)
