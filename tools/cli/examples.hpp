// The examples at the end of each command's help.
#pragma once

#include <string_view>

namespace gputrace {

struct Example {
  std::string_view command;  // Whose help shows it.
  std::string_view line;
  std::string_view meaning;
};

inline constexpr Example kExamples[] = {
    {"gputrace", "gputrace run python train.py", "run a job, and report if anything is wrong"},
    {"gputrace", "gputrace report", "diagnose the job that was recorded here"},
    {"gputrace", "gputrace attach 4321", "diagnose a job that is stuck right now"},
    {"gputrace", "gputrace check --gpu H100", "will this environment run on an H100?"},
    {"gputrace", "gputrace check --help", "each command has examples of its own"},
    {"run", "gputrace run python train.py --epochs 3", "the job keeps its own options"},
    {"run", "gputrace run torchrun --nproc-per-node 4 train.py", "records every rank"},
    {"run", "gputrace run --hang-timeout 600 -- ./solver", "ends it after ten minutes of hanging"},
    {"run", "gputrace run --stall-timeout 900 python train.py", "also for a stuck kernel or loader"},
    {"report", "gputrace report", "the latest run in this folder"},
    {"report", "gputrace report --format brief", "five lines for a chat"},
    {"report", "gputrace report --format html -o report.html", "one page with pictures"},
    {"report", "gputrace report node1.pack node2.pack", "a job on several nodes"},
    {"attach", "gputrace attach 4321", "a launcher and all its workers"},
    {"attach", "gputrace attach --inject --duration 10 4321", "also record its calls for ten seconds"},
    {"watch", "gputrace watch", "the job that is recording in this folder"},
    {"watch", "gputrace watch --interval 5 traces/", "one that has GPUTRACE_OUTPUT=traces/"},
    {"steps", "gputrace steps", "where the time of the latest run went"},
    {"steps", "gputrace steps --rank 3 --format json", "one rank's, for a script"},
    {"memory", "gputrace memory", "who holds each GPU's memory"},
    {"memory", "gputrace memory --rank 0 job.pack", "only the GPUs of one rank"},
    {"diff", "gputrace diff monday.pack tuesday.pack", "what changed, the likeliest cause first"},
    {"diff", "gputrace diff good/ bad/", "the latest run of each folder"},
    {"summary", "gputrace summary /shared/packs", "one row for each run, then what keeps failing"},
    {"summary", "gputrace summary --format json runs/", "the same for a script"},
    {"check", "gputrace check", "the active environment, on this machine"},
    {"check", "gputrace check --gpu \"RTX 5090\" --driver 570", "on another machine"},
    {"check", "gputrace check --gpu V100,A100,sm_90 kernels.whl", "a wheel, on each of three GPUs"},
    {"dump", "gputrace dump --rank 1 --kind collective", "one rank's collectives"},
    {"dump", "gputrace dump --kernel gemm --format jsonl", "some launches, for a script"},
    {"export", "gputrace export", "writes timeline.json, for ui.perfetto.dev"},
    {"export", "gputrace export --last 5 --rank 0,1", "two ranks' last five seconds"},
    {"pack", "gputrace pack", "writes trace.pack"},
    {"pack", "gputrace pack --redact -o issue.pack", "for a public bug report"},
    {"devices", "gputrace devices", "which GPU is cuda:0?"},
    {"devices", "CUDA_VISIBLE_DEVICES=2,3 gputrace devices", "and which would it be then?"},
    {"explain", "gputrace explain", "list the rules"},
    {"explain", "gputrace explain no-kernel-image", "what one means, and its fix"},
    {"kernel", "gputrace kernel install", "then choose that kernel, and run %gputrace in a cell"},
    {"install", "gputrace kernel install", "for the active environment"},
    {"install", "gputrace kernel install --name vision --python vision/bin/python", "for another one"},
    {"completion", "source <(gputrace completion bash)", "in ~/.bashrc"},
    {"completion", "source <(gputrace completion zsh)", "in ~/.zshrc, after compinit"},
    {"completion", "gputrace completion fish | source", "in ~/.config/fish/config.fish"},
};

}  // namespace gputrace
