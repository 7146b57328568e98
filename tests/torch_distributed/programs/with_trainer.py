"""The transformers Trainer, on a pretrained model or on a very small GPT-2 with random weights."""

import argparse

import evidence
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--compile", action="store_true")
options = parser.parse_args()

transformers.set_seed(0)
if options.model:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = " ".join(f"The number after {n} is {n + 1}." for n in range(30))
    tokens = torch.tensor(tokenizer(text).input_ids[:192]).view(12, 16)
else:
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    tokens = torch.randint(50, [12, 16])

arguments = transformers.TrainingArguments(
    use_cpu=True,
    torch_compile=options.compile,
    per_device_train_batch_size=2,
    num_train_epochs=1,
    # Unlike Adam's, its steps depend on the scale of the gradients.
    optim="sgd",
    learning_rate=0.01,
    max_grad_norm=0,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
rows = [{"input_ids": row, "labels": row} for row in tokens]
trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
if not options.compile:  # Evaluation would compile the model again.
    losses.append(trainer.evaluate()["eval_loss"])
graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
evidence.record(losses=losses, weights=model.num_parameters(), graphs=graphs)
torch.distributed.destroy_process_group()
