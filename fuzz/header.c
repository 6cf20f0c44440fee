/* The target `header`: eshkol_read, on a file that this writes in the working folder. */
#define _POSIX_C_SOURCE 200809L

#include <assert.h>

#include "eshkol_qllm.h"

/* Asks for a tensor that most files lack, or have in another shape. A refusal must not touch it. */
static void read_a_guess(const char *path) {
    float elements[] = {1, 1};
    const size_t shape[] = {2, 1};
    eshkol_tensor guess = eshkol_dense("w", elements, ESHKOL_FLOAT32, 2, shape);
    if (eshkol_read(path, &guess, 1)) assert(elements[0] == 1 && elements[1] == 1);
}

/* The buffer has no byte to spare, so that the sanitizer sees a write past its end. */
static void read_entry(const esk_file *file, const esk_entry *entry, int dtype) {
    const esk_dtype *from = esk_find_dtype(0, entry->code), *to = esk_find_dtype(dtype, NULL);
    size_t length = entry->shape.product * to->width;
    char *bytes = malloc(length);
    eshkol_tensor tensor =
        eshkol_dense(entry->name, bytes, dtype, entry->shape.count, entry->shape.first);
    const char *error = eshkol_read(file->path, &tensor, 1);
    assert(!error == (esk_is_utf8(entry->name) && entry->shape.count <= ESHKOL_MAX_DIMS));
    if (!error && from == to) assert(memcmp(bytes, file->data.bytes + entry->begin, length) == 0);
    free(bytes);
}

static bool read_each_entry(const char *path) {
    static const int floats[] = {ESHKOL_FLOAT64, ESHKOL_FLOAT32, ESHKOL_FLOAT16, ESHKOL_BF16};
    esk_file file = {.path = path};
    bool is_valid = !esk_read_file(&file);
    for (size_t i = 0; is_valid && i < esk_entry_count(&file); i++) {
        const esk_entry *entry = &esk_entries(&file)[i];
        const esk_dtype *dtype = esk_find_dtype(0, entry->code);
        if (dtype && !dtype->converts) read_entry(&file, entry, dtype->dtype);
        for (size_t to = 0; dtype && dtype->converts && to < ESK_COUNT(floats); to++)
            read_entry(&file, entry, floats[to]);
    }
    free(file.header.bytes);
    free(file.entries.bytes);
    free(file.data.bytes);
    return is_valid;
}

bool is_accepted(const uint8_t *data, size_t size) {
    const char *path = "input.safetensors";
    remove(path); /* Some file systems flush a file that is written over. */
    FILE *stream = fopen(path, "wb");
    if (!stream || fwrite(data, 1, size, stream) != size || fclose(stream) != 0) abort();
    read_a_guess(path);
    return read_each_entry(path);
}

/* The second file has its header's length made right. A zero byte ends the header. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint64_t length;
    is_accepted(data, size);
    if (size < sizeof length) return 0;
    length = strnlen((const char *)data + sizeof length, size - sizeof length);
    uint8_t *mended = memcpy(malloc(size), data, size);
    is_accepted(memcpy(mended, &length, sizeof length), size);
    free(mended);
    return 0;
}
