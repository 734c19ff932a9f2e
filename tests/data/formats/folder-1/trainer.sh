# A stub trainer: trainer.sh MP PP MICRO_BATCH RECOMPUTE KERNEL SETTINGS
if [ "$4" = False ] && [ $(($3 * 2)) -gt $(($1 * 3)) ]; then echo "RuntimeError: CUDA out of memory"; exit 1; fi
if [ "$2" = 4 ]; then echo "ValueError: the stub has no such pipeline"; exit 1; fi
speed=$((40000 + 400 * $3 - 300 * $1 - 2500 * $2))
[ "$4" = True ] && speed=$((speed * 3 / 4))
[ "$5" = plain ] && speed=$((speed - 100))
for step in 1 2 3 4 5 6 7 8 9 10 11 12; do echo "step $step tokens/s: $((speed + step % 3 * 300))"; done
