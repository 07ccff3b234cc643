tool: Composer with sharded FSDP checkpoints
source:
  repository: mosaicml/composer
  commit: "640518880"
  files: [composer/callbacks/checkpoint_saver.py, composer/utils/checkpoint.py, composer/trainer/trainer.py]
settings: state_dict_type=sharded, save_interval=1000ba, autoresume, two ranks
directory: <save_folder>/
saves:
  - {step: 1000, epoch: 0}
  - {step: 2000, epoch: 0}
  - {step: 3000, epoch: 1}
save:
  - {write: "ep{epoch}-ba{step}", as: dcp, tensors: [state.model.model.transformer.wte.weight, state.optimizers.DecoupledAdamW.state.model.transformer.wte.weight.exp_avg]}
  - {remove: latest-rank0.pt}
  - {link: latest-rank0.pt, to: "ep{epoch}-ba{step}"}
resume:
  finds: {pointer: latest-rank0.pt}
  needs: [latest-rank0.pt, "ep{epoch}-ba{step}"]
