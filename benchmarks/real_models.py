"""GPT-2 124M at 8x1024 and Llama 1.1B at 4x2048, under bf16 autocast with AdamW. Needs transformers."""

import torch
import transformers as hf


def _gpt2(small):
    sizes = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 5003} if small else {}
    config = hf.GPT2Config(use_cache=False, **sizes)
    return hf.GPT2LMHeadModel(config), (4, 128) if small else (8, 1024)


def _llama(small):
    width, layers, heads, vocabulary = (256, 2, 8, 4000) if small else (2048, 22, 32, 32000)
    config = hf.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=4,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), (4, 128) if small else (4, 2048)


MODELS = {"gpt2": _gpt2, "llama": _llama}


class Training:
    """`small` shrinks the model, to try a script on a CPU."""

    def __init__(self, name, device, small=False):
        torch.manual_seed(0)
        with torch.device(device):
            self.model, self.batch = MODELS[name](small)
        self.device, self.optimizer = device, torch.optim.AdamW(self.model.train().parameters(), 1e-4, foreach=True)

    def step(self):
        """Reads the loss, as a loop that logs does, so the host cannot run ahead and hide its own work."""
        tokens = torch.randint(self.model.config.vocab_size, self.batch, device=self.device)
        with torch.autocast(self.device, torch.bfloat16):
            loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


class CompiledTraining(Training):
    def __init__(self, name, device, small=False):
        super().__init__(name, device, small)
        self.model.compile()


class Decoding:
    """Greedy decoding with `generate`, in bf16 with a batch of one. A step is one call that makes `TOKENS` tokens."""

    TOKENS = 100

    def __init__(self, name, device, small=False):
        torch.manual_seed(0)
        with torch.device(device):
            self.model, self.device = MODELS[name](small)[0].bfloat16().eval(), device

    def step(self):
        prompt = torch.randint(self.model.config.vocab_size, (1, 64), device=self.device)
        lengths = {"min_new_tokens": self.TOKENS, "max_new_tokens": self.TOKENS}
        options = {"attention_mask": torch.ones_like(prompt), "use_cache": True, "do_sample": False, "pad_token_id": 0}
        return self.model.generate(prompt, **lengths, **options)[0, -1].item()
