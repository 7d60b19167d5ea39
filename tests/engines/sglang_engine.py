"""Generates from a tiny Llama with SGLang's engine on the CPU. Arguments: a folder for the model, and the ranks."""

import json
import sys

if __name__ == "__main__":
    import sglang
    import torch
    import transformers

    folder, ranks = sys.argv[1], int(sys.argv[2])
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, initializer_range=0.2, **sizes))
    model.save_pretrained(folder)
    expected = model.generate(torch.tensor([[1, 5, 9]]), max_new_tokens=6, do_sample=False)[0, 3:].tolist()
    engine = sglang.Engine(
        model_path=folder,
        device="cpu",
        dtype="float32",
        tp_size=ranks,
        host="127.0.0.1",
        log_level="info",
        attention_backend="torch_native",
        grammar_backend="none",
        skip_tokenizer_init=True,
        disable_cuda_graph=True,
        disable_overlap_schedule=True,
        max_total_tokens=512,
    )
    try:
        found = engine.generate(input_ids=[1, 5, 9], sampling_params={"temperature": 0, "max_new_tokens": 6})
    finally:
        engine.shutdown()
    print(json.dumps({"found": found["output_ids"], "expected": expected}))
