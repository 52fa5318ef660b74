"""Tiny models with random weights, each with a batch. Nothing is downloaded."""

import torch
import transformers as hf

ENDS = {"vocab_size": 11, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = ENDS | SIZES | {"initializer_range": 0.5}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 4}
BART = ENDS | {"d_model": 8, "init_std": 0.5} | {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 1, "ffn_dim": 8}.items()
}  # fmt: skip
GPT2 = ENDS | {"n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
T5 = ENDS | {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0}
REFORMER = ENDS | {
    "hidden_size": 8, "attn_layers": ["local"], "local_attn_chunk_length": 6, "is_decoder": True,
    "axial_pos_embds": False, "feed_forward_size": 8, "attention_head_size": 4,
    "hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0,
}  # fmt: skip
SEGFORMER = {
    "num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "strides": [2],
    "patch_sizes": [3], "num_attention_heads": [1], "mlp_ratios": [1], "decoder_hidden_size": 8,
    "num_labels": 3, "initializer_range": 0.5,
}  # fmt: skip
CONFIGS = {
    "GPT2LMHeadModel": GPT2,
    "LlamaForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER | {"final_logit_softcapping": 2.0},
    "CohereForCausalLM": DECODER | {"logit_scale": 0.5},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 3, "output_router_logits": True},
    "BartForCausalLM": BART,
    "BartForConditionalGeneration": BART,
    "T5ForConditionalGeneration": T5,
    "ReformerModelWithLMHead": REFORMER,
    "BertForMaskedLM": TEXT,
    "BertForSequenceClassification": TEXT | {"num_labels": 3},
    "LlamaForSequenceClassification": DECODER | {"num_labels": 3},
    "RobertaForTokenClassification": TEXT | {"num_labels": 3},
    "BertForQuestionAnswering": TEXT,
    "BertForMultipleChoice": TEXT,
    "ViTForImageClassification": SIZES | {"image_size": 8, "patch_size": 4, "num_labels": 3},
    "SegformerForSemanticSegmentation": SEGFORMER,
}


def tiny(name, **changes):
    torch.manual_seed(0)
    kind = getattr(hf, name)
    model = kind(kind.config_class(**CONFIGS.get(name, {}) | changes)).eval()
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model.train("Reformer" in name)  # its backward pass demands that


def batch_for(name):
    torch.manual_seed(1)
    tokens, classes = torch.randint(3, 11, (4, 6)), torch.tensor([0, 2, -100, 1])
    labels = torch.where(torch.rand(4, 6) < 0.2, -100, tokens)
    if "Segmentation" in name:
        labels = torch.where(torch.rand(4, 8, 8) < 0.2, 255, torch.randint(3, (4, 8, 8)))
    elif "Token" in name:
        labels = torch.where(labels < 0, labels, labels % 3)
    elif "Classification" in name or "Choice" in name:
        labels = classes
    if "Question" in name:
        return {
            "input_ids": tokens,
            "start_positions": tokens[:, 0] % 6,
            "end_positions": tokens[:, 1] % 6,
        }
    if "Image" in name or "Segmentation" in name:
        return {"pixel_values": torch.randn(4, 3, 8, 8), "labels": labels}
    return {"input_ids": tokens.reshape(4, 3, 2) if "Choice" in name else tokens, "labels": labels}


def rows_of(batch):
    return [{key: value[row] for key, value in batch.items()} for row in range(4)]


def arguments_for(folder, kind=hf.TrainingArguments, **options):
    """Plain SGD at one rate, so that two runs can be compared."""
    defaults = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    defaults |= {"report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    return kind(str(folder), **defaults | options)


def take_steps(model, batch, count=1, rate=0.1):
    optimizer = torch.optim.SGD([it for it in model.parameters() if it.requires_grad], rate)
    for _ in range(count):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model
