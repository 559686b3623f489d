// Drive llama.cpp as drivers.py does the other engines. Usage: llama_driver MODEL.gguf THREADS

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "llama.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static void require(int condition, const char *message) {
  if (!condition) fprintf(stderr, "%s\n", message), exit(1);
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static void add(llama_batch *batch, llama_token token, int sequence, int position, int wanted) {
  int i = batch->n_tokens++;
  batch->token[i] = token, batch->pos[i] = position, batch->logits[i] = wanted;
  batch->n_seq_id[i] = 1, batch->seq_id[i][0] = sequence;
}

// Compute the batch, and replace it with each sequence's best next token.
static void step(struct llama_context *context, llama_batch *batch, int vocabulary) {
  require(llama_decode(context, *batch) == 0, "llama_decode failed");
  int count = batch->n_tokens;
  batch->n_tokens = 0;
  for (int i = 0; i < count; i++) {
    if (!batch->logits[i]) continue;
    const float *logits = llama_get_logits_ith(context, i);
    int best = 0;
    float peak = logits[0];
    for (int token = 1; token < vocabulary; token++) {
      if (logits[token] > peak) peak = logits[best = token];
    }
    add(batch, best, batch->seq_id[i][0], batch->pos[i] + 1, 1);
  }
}

int main(int argc, char **argv) {
  llama_log_set(log_errors, NULL);
  llama_backend_init();
  const char *features = llama_print_system_info();
  require(strstr(features, "AVX2 = 1") || strstr(features, "NEON = 1"),
          "This llama.cpp has no vector instructions, so it is no baseline. Build it with -DGGML_NATIVE=ON.");
  struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
  require(model != NULL, "Cannot load the model");
  int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model)), prompts, length, count, token;
  struct llama_context *context = NULL;
  struct llama_context_params last = {0};

  while (scanf("%d %d %d", &prompts, &length, &count) == 3) {
    int wants_logits = prompts == 0;
    if (wants_logits) prompts = 1;
    struct llama_context_params params = llama_context_default_params();
    params.n_seq_max = prompts, params.n_ctx = prompts * (length + count);
    params.n_batch = params.n_ctx, params.n_threads = params.n_threads_batch = atoi(argv[2]);
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    if (params.n_ctx != last.n_ctx || params.n_seq_max != last.n_seq_max) {
      if (context) llama_free(context);
      require((context = llama_init_from_model(model, last = params)) != NULL, "Cannot make a context");
    }
    llama_memory_clear(llama_get_memory(context), false);
    llama_batch batch = llama_batch_init(prompts * length, 0, 1);
    for (int i = 0; i < prompts * length && scanf("%d", &token) == 1; i++) {
      add(&batch, token, i / length, i % length, i % length >= length - (wants_logits ? count : 1));
    }
    if (wants_logits) {
      require(llama_decode(context, batch) == 0, "llama_decode failed");
      fwrite(llama_get_logits(context), sizeof(float) * vocabulary, count, stdout);
      llama_batch_free(batch);
      continue;
    }
    double start = now();
    step(context, &batch, vocabulary);
    double first = now();
    for (int i = 1; i < count; i++) step(context, &batch, vocabulary);
    printf("%f %f %d\n", first - start, now() - first, batch.n_tokens * (count - 1));
    fflush(stdout);
    llama_batch_free(batch);
  }
}
