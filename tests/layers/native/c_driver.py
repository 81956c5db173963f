"""A program, valid as C99 and as C++, that checks the interface of the two libraries of test_library.py."""

SOURCE_CODE = r"""
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "net/net.h"
#include "pair/pair.h"
#include "pair/pair.h"

#define CHECK(condition) do { if (!(condition)) { printf("line %d: %s\n", __LINE__, #condition); exit(1); } } while (0)
#define INPUT_BYTES (PAIR_INPUT_SIZE * sizeof(float))
#define OUTPUT_BYTES (PAIR_OUTPUT0_SIZE * sizeof(float))
#define ROW_BYTES (PAIR_INPUT_WIDTH * PAIR_INPUT_CHANNELS)

static const char *kernels;

/* Returns dirty memory between two guard pages, which adjoins the upper or the lower one. */
static void *allocate_guarded(size_t size, int is_at_end) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), accessible = (size + page - 1) / page * page;
    char *memory = (char *)mmap(NULL, accessible + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
    CHECK(mprotect(memory, accessible, PROT_READ | PROT_WRITE) == 0);
    memset(memory, 0xFF, accessible);
    return is_at_end ? memory + accessible - size : memory;
}

static void *read_guarded(const char *path, size_t size, int is_at_end) {
    void *data = allocate_guarded(size, is_at_end);
    FILE *file = fopen(path, "rb");
    CHECK(file && fread(data, size, 1, file) == 1);
    fclose(file);
    return data;
}

static void *serve_calls(void *workspace) {
    CHECK(pair_run_worker(workspace, 1) == 0);
    return NULL;
}

/* Runs both models, the second with a worker thread. */
static void *check_outputs(void *argument) {
    int is_at_end = (int)((size_t)argument % 2);
    const float *input = (float *)read_guarded("pair/test_input.bin", INPUT_BYTES, is_at_end);
    const char *expected = (char *)read_guarded("reference.bin", 2 * OUTPUT_BYTES, is_at_end);
    const uint8_t *pixels = (uint8_t *)read_guarded("pair/test_pixels.bin", PAIR_INPUT_SIZE, is_at_end);
    size_t padded_row_bytes = ROW_BYTES + 5;
    uint8_t *padded = (uint8_t *)allocate_guarded(PAIR_INPUT_HEIGHT * padded_row_bytes - 5, is_at_end);
    for (int y = 0; y < PAIR_INPUT_HEIGHT; y++) {
        memcpy(padded + y * padded_row_bytes, pixels + y * ROW_BYTES, ROW_BYTES);
    }
    float *outputs[PAIR_OUTPUT_COUNT];
    for (int i = 0; i < PAIR_OUTPUT_COUNT; i++) outputs[i] = (float *)allocate_guarded(OUTPUT_BYTES, is_at_end);
    void *net = allocate_guarded(NET_WORKSPACE_BYTES, is_at_end);
    void *pair = allocate_guarded(PAIR_WORKSPACE_BYTES, is_at_end);
    CHECK(net_init(net) == 0 && pair_init_kernels(pair, kernels) == 0);
    CHECK(strcmp(pair_get_kernels(pair), kernels) == 0);
    pthread_t worker;
    CHECK(pthread_create(&worker, NULL, serve_calls, pair) == 0);
    for (int call = 0; call < 60; call++) {
        for (int i = 0; i < PAIR_OUTPUT_COUNT; i++) memset(outputs[i], 0, OUTPUT_BYTES);
        if (call % 3 == 0) CHECK(pair_run(input, outputs, pair) == 0);
        if (call % 3 == 1) CHECK(pair_run_pixels(pixels, ROW_BYTES, outputs, pair) == 0);
        if (call % 3 == 2) CHECK(pair_run_pixels(padded, padded_row_bytes, outputs, pair) == 0);
        CHECK(!memcmp(outputs[0], expected, OUTPUT_BYTES));
        CHECK(!memcmp(outputs[1], expected + OUTPUT_BYTES, OUTPUT_BYTES));
        CHECK(net_run(input, outputs[1], net) == 0 && !memcmp(outputs[1], expected, OUTPUT_BYTES));
    }
    CHECK(pair_stop_workers(pair) == 0 && pthread_join(worker, NULL) == 0);
    return NULL;
}

static void check_threads(void) {
    pthread_t threads[8];
    for (size_t i = 0; i < 8; i++) CHECK(pthread_create(&threads[i], NULL, check_outputs, (void *)i) == 0);
    for (size_t i = 0; i < 8; i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

static double read_seconds(clockid_t clock) {
    struct timespec time;
    CHECK(clock_gettime(clock, &time) == 0);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Waits until the thread's CPU time has stopped increasing, and returns it. */
static double wait_until_asleep(pthread_t thread) {
    clockid_t clock;
    CHECK(pthread_getcpuclockid(thread, &clock) == 0);
    for (int attempt = 0; attempt < 100; attempt++) {
        double seconds = read_seconds(clock);
        usleep(200000);
        if (read_seconds(clock) == seconds) return seconds;
    }
    CHECK(!"the worker never sleeps");
    return 0;
}

static void check_sleep(void) {
    static float input[PAIR_INPUT_SIZE], first[PAIR_OUTPUT0_SIZE], second[PAIR_OUTPUT1_SIZE];
    float *outputs[] = {first, second};
    void *pair = allocate_guarded(PAIR_WORKSPACE_BYTES, 0);
    pthread_t worker;
    CHECK(pair_init(pair) == 0 && pthread_create(&worker, NULL, serve_calls, pair) == 0);
    double seconds = wait_until_asleep(worker);
    CHECK(pair_run(input, outputs, pair) == 0);
    CHECK(wait_until_asleep(worker) > seconds);
    CHECK(pair_stop_workers(pair) == 0 && pthread_join(worker, NULL) == 0);
    CHECK(pair_run_worker(pair, 1) == 0 && pair_run(input, outputs, pair) == 0);
}

static void check_errors(void) {
    static float input[NET_INPUT_SIZE + 1], output[NET_OUTPUT_SIZE];
    float *outputs[] = {output, NULL};
    char *net = (char *)allocate_guarded(NET_WORKSPACE_BYTES, 0);
    char *pair = (char *)allocate_guarded(PAIR_WORKSPACE_BYTES, 0);
    CHECK(net_init(NULL) == NET_ERROR_ARGUMENT);
    CHECK(net_init(net + 32) == NET_ERROR_ALIGNMENT);
    CHECK(net_init_kernels(net, "mmx") == NET_ERROR_UNSUPPORTED);
    CHECK(net_run(input, output, net) == NET_ERROR_UNINITIALIZED && net_get_kernels(net) == NULL);
    CHECK(net_init(net) == 0 && pair_init(pair) == 0);
    CHECK(net_run(input, output, pair) == NET_ERROR_UNINITIALIZED);
    void *copy = memcpy(allocate_guarded(NET_WORKSPACE_BYTES, 0), net, NET_WORKSPACE_BYTES);
    CHECK(net_run(input, output, copy) == NET_ERROR_UNINITIALIZED);
    CHECK(net_run(NULL, output, net) == NET_ERROR_ARGUMENT && net_run(input, NULL, net) == NET_ERROR_ARGUMENT);
    CHECK(net_run((float *)((char *)input + 1), output, net) == NET_ERROR_ALIGNMENT);
    CHECK(pair_run(input, outputs, pair) == PAIR_ERROR_ARGUMENT && pair_run(input, NULL, pair) == PAIR_ERROR_ARGUMENT);
    outputs[1] = output;
    CHECK(pair_run_pixels((uint8_t *)input, ROW_BYTES - 1, outputs, pair) == PAIR_ERROR_ARGUMENT);
    CHECK(pair_run_worker(pair, 0) == PAIR_ERROR_ARGUMENT && pair_run_worker(pair, 2) == PAIR_ERROR_ARGUMENT);
    CHECK(net_run_worker(net, 1) == NET_ERROR_ARGUMENT);
    CHECK(!net_get_class_name(-1) && !net_get_class_name(NET_CLASS_COUNT) && !pair_get_class_name(0));
}

static void print_names(void) {
    for (int i = 0; i < NET_CLASS_COUNT; i++) printf("%s|", net_get_class_name(i));
    for (int i = 0; i < PAIR_OUTPUT_COUNT; i++) printf("%s|", pair_get_output_name(i));
    printf("%s", NET_NOTE);
}

int main(int argc, char **argv) {
    kernels = argv[argc - 1];
    if (!strcmp(argv[1], "threads")) check_threads();
    else if (!strcmp(argv[1], "sleep")) check_sleep();
    else if (!strcmp(argv[1], "errors")) check_errors();
    else print_names();
    return 0;
}
"""
