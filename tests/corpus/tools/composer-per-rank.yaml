tool: Composer with one file for each rank
source:
  package: mosaicml==0.27.0
  files: [composer/callbacks/checkpoint_saver.py, composer/utils/checkpoint.py, composer/trainer/trainer.py]
# Later versions have no DeepSpeed, and write a file for each rank only as the shards of composer-sharded.yaml.
settings: DeepSpeed, save_interval=1000ba, autoresume with a save_latest_filename that ends in .pt.tar, two ranks
directory: <save_folder>/
saves:
  - {step: 1000, epoch: 0}
  - {step: 2000, epoch: 0}
  - {step: 3000, epoch: 1}
save:
  # Rank 0 writes its tar twice: with Composer's state, then again with DeepSpeed's files added.
  - {write: "ep{epoch}-ba{step}-rank0.pt.tar", as: binary}
  - {write: "ep{epoch}-ba{step}-rank{rank}.pt.tar", as: binary}
  - {remove: latest-rank0.pt.tar}
  - {link: latest-rank0.pt.tar, to: "ep{epoch}-ba{step}-rank0.pt.tar"}
  - {remove: latest-rank1.pt.tar}
  - {link: latest-rank1.pt.tar, to: "ep{epoch}-ba{step}-rank1.pt.tar"}
resume:
  finds: {pointer: latest-rank0.pt.tar}
  needs: ["latest-rank{rank}.pt.tar", "ep{epoch}-ba{step}-rank{rank}.pt.tar"]
