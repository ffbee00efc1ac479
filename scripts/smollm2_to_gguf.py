"""Download a SmolLM2 chat model and write it as GGUF: smollm2_to_gguf.py SIZE OUTPUT."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import deserialize

# The model's own template drops tools and tool calls. This is the same ChatML
# with both added; llama-server derives its tool-call grammar and parser from it.
# That grammar allows any text before a call, even with tool_choice="required",
# and the model was not trained on tools, so worked examples show it what to do.
CHAT_TEMPLATE = r"""
{%- macro turn(role, text) -%}
  {{- '<|im_start|>' + role + '\n' + text + '<|im_end|>\n' -}}
{%- endmacro -%}
{%- macro example(question, name, arguments, result, answer) -%}
  {{- turn('user', question) -}}
  {%- set json = '{"name": "' + name + '", "arguments": ' + arguments + '}' -%}
  {{- turn('assistant', '<tool_call>' + json + '</tool_call>') -}}
  {{- turn('user', 'Tool result: ' + result) + turn('assistant', answer) -}}
{%- endmacro -%}
{%- set has_system = messages[0].role == 'system' -%}
{{- '<|im_start|>system\n' -}}
{{- (messages[0].content if has_system else 'You are a helpful AI assistant.') -}}
{%- if tools -%}
  {{- '\nTools:' -}}
  {%- for tool in tools -%}
    {{- '\n' + tool.function.name + ': ' + (tool.function.description or '') -}}
  {%- endfor -%}
{%- endif -%}
{{- '<|im_end|>\n' -}}
{%- if tools -%}
  {{- example('What time is it in Lima?', 'clock', '{"city": "Lima"}',
              '9:15', 'It is 9:15 in Lima.') -}}
  {{- example('Hi, I am Bo.', 'greet', '{"who": "Bo"}', 'Welcome, Bo', 'Welcome, Bo.') -}}
  {{- example('Multiply 6 by 7.', 'multiply', '{"a": 6, "b": 7}', '42', 'The answer is 42.') -}}
{%- endif -%}
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- if message.role == 'tool' -%}
    {{- '<|im_start|>user\nTool result: ' + message.content -}}
  {%- else -%}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') -}}
    {%- for call in message.tool_calls or [] -%}
      {{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' -}}
      {{- (call.function.arguments | tojson) + '}</tool_call>' -}}
    {%- endfor -%}
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
""".strip()


def fetch(model: str, name: str) -> bytes:
    return Path(hf_hub_download(f"HuggingFaceTB/{model}", name)).read_bytes()


def add_shape(out: gguf.GGUFWriter, config: dict) -> None:
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(out: gguf.GGUFWriter, model: str, config: dict) -> None:
    tokenizer = json.loads(fetch(model, "tokenizer.json"))
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(vocab, key=vocab.get)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(CHAT_TEMPLATE)


def add_weights(out: gguf.GGUFWriter, model: str, config: dict) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for source, tensor in sorted(deserialize(fetch(model, "model.safetensors"))):
        if tensor["dtype"] != "BF16":
            raise SystemExit(f"{source}: expected BF16, found {tensor['dtype']}")
        # numpy has no bfloat16, but one is simply the top half of a float32.
        bits = np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16
        weights = bits.view(np.float32).reshape(tensor["shape"])
        if ".q_proj." in source or ".k_proj." in source:
            # The checkpoint rotates row i of a head with row i + head_size/2;
            # llama.cpp rotates neighbouring rows, so put each pair side by side.
            head, row = np.divmod(np.arange(len(weights)), head_size)
            weights = weights[head * head_size + row // 2 + row % 2 * (head_size // 2)]
        name = names.get_name(source, try_suffixes=[".weight"])
        if weights.ndim == 1:
            out.add_tensor(name, weights)
        else:
            q8 = gguf.GGMLQuantizationType.Q8_0
            out.add_tensor(name, gguf.quantize(weights, q8), raw_dtype=q8)


def main(size: str, path: str) -> None:
    model = f"SmolLM2-{size}-Instruct"
    config = json.loads(fetch(model, "config.json"))
    out = gguf.GGUFWriter(path, "llama")
    out.add_name(model)
    add_shape(out, config)
    add_tokenizer(out, model, config)
    add_weights(out, model, config)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
