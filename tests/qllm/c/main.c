/* The owner's program: prog [key=value...] [write=FILE] [read=FILE] [ids=3,1,4]
 *
 * Files are written and read in the order given. Prints the logits, one position to a line.
 */
#include "model.h"

/* `ids` has room for one id per character. */
static bool parse_ids(const char *text, int64_t *ids, size_t *seq) {
    for (*seq = 0; *text; ++*seq) {
        char *end;
        ids[*seq] = strtoll(text, &end, 10);
        if (end == text || (*end && *end != ',')) return false;
        text = *end ? end + 1 : end;
    }
    return true;
}

static void print_logits(const model *m, const int64_t *ids, size_t seq) {
    size_t vocab = m->config.vocab_size;
    real *logits = model_logits(m, ids, seq);
    for (size_t i = 0; i < seq * vocab; i++)
        printf("%.17g%c", (double)logits[i], (i + 1) % vocab ? ' ' : '\n');
    free(logits);
}

static const char *run(const model *m, const char *text) {
    size_t seq;
    int64_t *ids = allocate(strlen(text), sizeof *ids);
    bool valid = parse_ids(text, ids, &seq) && model_accepts(m, ids, seq);
    if (valid) print_logits(m, ids, seq);
    free(ids);
    return valid ? NULL : "ids must be at most max_seq_len numbers, each below vocab_size";
}

int main(int argc, char **argv) {
    const char *ids = "";
    size_t count = 0;
    for (int i = 1; i < argc; i++) {
        if (strncmp(argv[i], "ids=", 4) == 0) ids = argv[i] + 4;
        else argv[count++] = argv[i];
    }
    model m;
    const char *error = model_create(&m, argv, count);
    if (!error) error = run(&m, ids);
    if (error) fprintf(stderr, "%s\n", error);
    model_free(&m);
    return error ? 2 : 0;
}
