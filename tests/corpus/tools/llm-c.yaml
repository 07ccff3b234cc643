tool: llm.c
source:
  repository: karpathy/llm.c
  commit: f1e2ace
  files: [train_gpt2.cu, llmc/utils.h, llmc/logger.h]
settings: -n 5000 -y 1, no rotation (the default), two ranks
directory: <the directory given with -o>/
saves:
  - {step: 5000}
  - {step: 10000}
  - {step: 15000}
save:
  - {append: main.log}
  - {write: "model_{step:08d}.bin", as: binary}
  - {write: "state_{step:08d}_{rank:05d}.bin", as: binary}
  - {write: "DONE_{step:08d}", as: empty}
resume:
  finds: {highest: "DONE_{step:08d}"}
  needs: ["DONE_{step:08d}", "model_{step:08d}.bin", "state_{step:08d}_{rank:05d}.bin"]
