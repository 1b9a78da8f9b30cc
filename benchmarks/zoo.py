"""Small models of many architectures, with random weights. Each entry gives a model and a batch for it."""

import torch
import transformers as hf
from torch import nn

VOCABULARY, WIDTH, LENGTH = 2000, 128, 72
_TEXT = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 2}
_BLOCKS = {"num_attention_heads": 4, "intermediate_size": 3 * WIDTH}
_IMAGES = {"num_labels": 10}


def _text(padded=False):
    tokens = torch.randint(3, VOCABULARY, (3, LENGTH))
    mask = torch.ones_like(tokens)
    if padded:
        mask[0, :9] = mask[1, -17:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def _pictures(size=64):
    return {"pixel_values": torch.randn(6, 3, size, size), "labels": torch.randint(10, (6,))}


def _transcripts():
    return torch.randint(3, 30, (3, 8))


class Recurrent(nn.Module):
    """A speech model of the older kind: convolution, LSTM, GRU and CTC."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(40, 64, 5, 2), nn.BatchNorm1d(64), nn.Hardtanh(0, 20))
        self.lstm, self.gru = nn.LSTM(64, 48, 2, bidirectional=True), nn.GRU(96, 64)
        self.head = nn.Linear(64, 30)

    def forward(self, features, labels):
        logits = self.head(self.gru(self.lstm(self.front(features).permute(2, 0, 1))[0].to(self.head.weight.dtype))[0])
        lengths = [len(logits)] * len(labels), [labels.shape[1]] * len(labels)
        return {"loss": nn.functional.ctc_loss(logits.float().log_softmax(-1), labels, *lengths)}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(8, 32), nn.SiLU()
        )
        self.deep = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(32, 64, 3, 2, 1), nn.InstanceNorm2d(64), nn.Mish())
        self.up = nn.Sequential(
            nn.ConvTranspose2d(64, 32, 2, 2), nn.PReLU(), nn.Upsample(scale_factor=2, mode="bilinear")
        )
        self.head = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(64, 5, 1))

    def forward(self, pixel_values, labels):
        near = self.down(pixel_values)
        return {"loss": nn.functional.cross_entropy(self.head(torch.cat([near, self.up(self.deep(near))], 1)), labels)}


class Classifier(nn.Module):
    def __init__(self, kind):
        import timm

        super().__init__()
        self.body = timm.create_model(kind, num_classes=10, drop_rate=0.1).to(memory_format=torch.channels_last)

    def forward(self, pixel_values, labels):
        return {"loss": nn.functional.cross_entropy(self.body(pixel_values), labels, label_smoothing=0.1)}


ZOO = {
    "gpt2": lambda: (hf.GPT2LMHeadModel(hf.GPT2Config(**_TEXT, n_head=4, attn_pdrop=0)), _text()),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**_TEXT, **_BLOCKS, num_key_value_heads=2)), _text()),
    "qwen3, padded": lambda: (
        hf.Qwen3ForCausalLM(hf.Qwen3Config(**_TEXT, **_BLOCKS, num_key_value_heads=2, head_dim=32)),
        _text(padded=True),
    ),
    "bloom": lambda: (hf.BloomForCausalLM(hf.BloomConfig(**_TEXT, n_head=4)), _text(padded=True)),
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**_TEXT, **_BLOCKS)), _text(padded=True)),
    "t5": lambda: (
        hf.T5ForConditionalGeneration(
            hf.T5Config(**_TEXT, d_kv=32, d_ff=256, num_heads=4, num_decoder_layers=2, decoder_start_token_id=0)
        ),
        _text(padded=True),
    ),
    "mixtral": lambda: (
        hf.MixtralForCausalLM(
            hf.MixtralConfig(**_TEXT, **_BLOCKS, num_key_value_heads=2, num_local_experts=4, output_router_logits=True)
        ),
        _text(),
    ),
    "mamba": lambda: (hf.MambaForCausalLM(hf.MambaConfig(**_TEXT, state_size=8)), _text()),
    "vit": lambda: (
        hf.ViTForImageClassification(
            hf.ViTConfig(hidden_size=WIDTH, num_hidden_layers=2, **_BLOCKS, image_size=64, patch_size=8, **_IMAGES)
        ),
        _pictures(),
    ),
    "swin": lambda: (
        hf.SwinForImageClassification(
            hf.SwinConfig(image_size=64, embed_dim=32, depths=[2, 2], num_heads=[2, 4], window_size=4, **_IMAGES)
        ),
        _pictures(),
    ),
    "resnet": lambda: (
        hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=32, hidden_sizes=[64, 128], depths=[1, 1], **_IMAGES)
        ),
        _pictures(),
    ),
    "convnext": lambda: (
        hf.ConvNextForImageClassification(
            hf.ConvNextConfig(num_stages=2, hidden_sizes=[32, 64], depths=[1, 1], **_IMAGES)
        ),
        _pictures(),
    ),
    "unet": lambda: (UNet(), {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.randint(5, (3, 32, 32))}),
    "wav2vec2": lambda: (
        hf.Wav2Vec2ForCTC(
            hf.Wav2Vec2Config(hidden_size=WIDTH, num_hidden_layers=2, **_BLOCKS, conv_dim=[32] * 7, layerdrop=0)
        ),
        {"input_values": torch.randn(3, 12000), "labels": _transcripts()},
    ),
    "whisper": lambda: (
        hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(
                **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in _WHISPER.items()},
                **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
                vocab_size=VOCABULARY,
                d_model=WIDTH,
                max_source_positions=100,
            )
        ),
        {"input_features": torch.randn(3, 80, 200), "labels": _transcripts()},
    ),
    "lstm with ctc": lambda: (Recurrent(), {"features": torch.randn(3, 40, 60), "labels": _transcripts()}),
}
_WHISPER = {"layers": 2, "attention_heads": 4, "ffn_dim": 256}


def build(name):
    """Beside the zoo's own names: `timm:MODEL`, and `hf:MODEL_TYPE` for a causal language model."""
    source, _, kind = name.partition(":")
    if source == "timm":
        return Classifier(kind), _pictures(96)
    if source == "hf":
        config = hf.AutoConfig.for_model(
            kind, **_TEXT, **_BLOCKS, num_key_value_heads=4, pad_token_id=0, use_cache=False
        )
        return hf.AutoModelForCausalLM.from_config(config), _text(padded=True)
    return ZOO[name]()


def train_step(model, batch, optimizer, scaler, autocast):
    optimizer.zero_grad()
    with autocast:
        loss = model(**batch)["loss"]
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()


OPTIMIZERS = (
    lambda parameters: torch.optim.AdamW(parameters, 1e-3, foreach=True),
    lambda parameters: torch.optim.AdamW(parameters, 1e-4, fused=True),
    lambda parameters: torch.optim.SGD(parameters, 1e-2, momentum=0.9, weight_decay=1e-4, nesterov=True),
    lambda parameters: torch.optim.Adam(parameters, 1e-5, amsgrad=True, foreach=False),
    lambda parameters: torch.optim.RMSprop(parameters, 1e-4),
)
